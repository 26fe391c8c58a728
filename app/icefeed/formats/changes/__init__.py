"""Reads the files of AWS DMS and Debezium as rows with an operation and an order.

The operation is I, U or D. The order is text that sorts as the changes were made. Start at `rows`.
"""
