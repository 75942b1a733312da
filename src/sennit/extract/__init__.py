"""Hidden states to files, and the protocol for sending them anywhere else."""

from sennit.engine.connectors import Connector, RowsHeader, RowWriter
from sennit.extract.connector import SafetensorsConnector, StorageError

__all__ = ["Connector", "RowWriter", "RowsHeader", "SafetensorsConnector", "StorageError"]
