"""Prints a figure beside its target."""


def at_least(what, value, target):
    print(f"  {what}: {value:.2f}; at least {target}: {'met' if value >= target else 'MISSED'}")


def at_most(what, value, target):
    print(f"  {what}: {value:.2f}; at most {target}: {'met' if value <= target else 'MISSED'}")
