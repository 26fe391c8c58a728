"""The engine without a JVM: worker processes, and Iceberg through pyiceberg."""
