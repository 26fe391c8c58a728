"""The parts of an ARN: `arn:partition:service:region:account:name`."""


def partition(arn: str) -> str:
    return arn.split(":")[1]


def service(arn: str) -> str:
    return arn.split(":")[2]


def region(arn: str) -> str:
    return arn.split(":")[3]


def account(arn: str) -> str:
    return arn.split(":")[4]


def name(arn: str) -> str:
    return arn.rpartition(":")[2]
