"""Simple conditions, which run on Arrow with the meaning that they have in Spark's SQL.

The driver parses a condition's text (`parser`) and gives it types (`compiler`). What comes out is
a small tree (`expressions`), and only that goes to the workers.
"""
