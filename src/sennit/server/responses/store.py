"""Recent responses, for `previous_response_id` and references to items. They last as long as the process."""

import reprlib
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

from sennit.engine.allowance import OverAllowanceError, allowance
from sennit.errors import InvalidArgumentError
from sennit.server import wire
from sennit.server.responses.body import ResponsesBody
from sennit.server.responses.items import ITEM, InputItem, MessageItem, ReferenceItem, as_messages
from sennit.server.wire import ApiError, Json

_OVERHEAD_BYTES = 300  # of the Python objects around a record, or around one of its items


@dataclass(frozen=True)
class Record:
    """All as JSON, whose size is known. It holds its whole conversation, so it needs no other record."""

    response: bytes
    messages: bytes  # that it answered, without its instructions
    items: dict[str, bytes]  # its output, by id

    @property
    def num_bytes(self) -> int:
        parts = (self.response, self.messages, *self.items.values())
        return sum(_OVERHEAD_BYTES + len(part) for part in parts)


class ResponseStore:
    """Beyond `max_bytes`, the records that were used longest ago are dropped. Threads may share one."""

    def __init__(self, max_bytes: int) -> None:
        self.num_bytes = 0
        self._max_bytes = max_bytes
        self._records: OrderedDict[str, Record] = OrderedDict()
        self._owners: dict[str, str] = {}  # the response of each item
        self._lock = threading.RLock()

    def add(self, response_id: str, record: Record) -> None:
        if record.num_bytes > self._max_bytes:
            return
        with self._lock:
            self._records[response_id] = record
            self._owners |= dict.fromkeys(record.items, response_id)
            self.num_bytes += record.num_bytes
            while self.num_bytes > self._max_bytes:
                self.remove(next(iter(self._records)))

    def get(self, response_id: str, field: str = "response_id") -> Record:
        with self._lock:
            if response_id not in self._records:
                raise _not_found(field, response_id)
            self._records.move_to_end(response_id)
            return self._records[response_id]

    def item(self, item_id: str, field: str) -> bytes:
        with self._lock:
            if item_id not in self._owners:
                raise _not_found(field, item_id)
            return self.get(self._owners[item_id]).items[item_id]

    def remove(self, response_id: str) -> None:
        with self._lock:
            record = self.get(response_id)
            del self._records[response_id]
            for item_id in record.items:
                del self._owners[item_id]
            self.num_bytes -= record.num_bytes


class Recall:
    """A request's whole conversation. What comes from the store is rationed as if the body had held it."""

    def __init__(self, store: ResponseStore, body: ResponsesBody, max_bytes: int) -> None:
        self.num_bytes = 0  # taken from the store
        self._max_bytes = max_bytes
        self.messages: list[Json] = []
        items: list[InputItem] = []
        if body.previous_response_id is not None:
            record = store.get(body.previous_response_id, "previous_response_id")
            self.messages = self._decode(record.messages)
            items = [ITEM.validate_python(self._decode(data)) for data in record.items.values()]
        given = [MessageItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input
        for index, item in enumerate(given):
            if isinstance(item, ReferenceItem):
                item = ITEM.validate_python(self._decode(store.item(item.id, f"input[{index}].id")))
            items.append(item)
        self.messages += as_messages(items)

    def _decode(self, data: bytes) -> Any:
        self.num_bytes += len(data)
        if self.num_bytes > self._max_bytes:
            raise InvalidArgumentError(
                f"input refers to over {self._max_bytes} stored bytes, the limit of a body; shorten the history",
                "input",
            )
        if self.num_bytes > allowance.get().max_stored_bytes:
            raise OverAllowanceError
        return wire.decode(data)


def _not_found(field: str, name: str) -> ApiError:
    message = (
        f"{field} is {reprlib.repr(name)}, which wasn't stored or has been dropped; send the whole history"
    )
    if field == "previous_response_id":
        return ApiError(400, message, field, "previous_response_not_found")
    return ApiError(404, message, field)
