"""The monitor's requests to the API, designed to cost a large broker little.

A long list is fetched a page at a time, sorted, filtered and cut to its columns by the broker.
"""

from collections.abc import Iterable
from typing import Any

from amqp_server.management.client import ApiClient, Refused, api_path
from amqp_server.management.monitor.model import Query, Record, RowPage, Suspects, Vitals, rate_path

PAGE_SIZE = 100
QUEUES_INSPECTED = 5

QUEUE_FIELDS = (
    *("name", "vhost", "durable", "exclusive", "auto_delete", "type", "policy", "message_stats"),
    *("messages", "messages_ready", "messages_unacknowledged", "messages_delayed"),
    *("oldest_message_age_ms", "messages_damaged", "read_error"),
    *("consumers", "consumers_at_prefetch"),
    *("node", "state", "reason", "synchronised_slave_nodes", "syncing", "message_bytes"),
    *("copies_wanted", "copies_missing"),
)


def optional(api: ApiClient, path: str, **query: Any) -> Any:
    """The answer, or None if the thing is gone, hidden from this user or unknown to this broker."""
    return api.try_get(path, range(500), **query)


def fetch_all(api: ApiClient, path: str, **query: Any) -> list[Record]:
    return [Record(fields) for fields in optional(api, path, **query) or []]


def fetch_page(api: ApiClient, path: str, query: Query, columns: Iterable[str] = ()) -> RowPage:
    """The pages that hold `query.rows`."""
    options = {
        "page_size": PAGE_SIZE,
        "sort": query.sort,
        "sort_reverse": query.descending,
        "name": query.search,
        "columns": ",".join(columns),
    }
    options = {name: value for name, value in options.items() if value}
    page = RowPage()
    for start in range(query.rows.start // PAGE_SIZE * PAGE_SIZE, query.rows.stop, PAGE_SIZE):
        try:
            answer = api.get(path, page=start // PAGE_SIZE + 1, **options)
        except Refused as error:
            if error.status != 400 or start == 0:
                raise
            # The list has shrunk to less than this page.
            return page if page.rows else RowPage(total=start)
        page.total = answer["filtered_count"]
        page.rows.update(enumerate(map(Record, answer["items"]), start))
        if page.total <= start + PAGE_SIZE:
            break
    return page


def arrange(records: list[Record], query: Query, searched: Iterable[str]) -> RowPage:
    """Filter and sort a list that the API sent whole, without paging."""
    wanted = query.search.casefold()
    found = [r for r in records if any(wanted in r.text(path).casefold() for path in searched)]
    found.sort(key=lambda r: (r.number(query.sort), r.text(query.sort)), reverse=query.descending)
    return RowPage(dict(enumerate(found)), len(found))


def fetch_vitals(api: ApiClient) -> Vitals:
    overview = Record(api.get("/api/overview"))
    return Vitals(overview, fetch_all(api, "/api/nodes"), fetch_all(api, "/api/unroutable"))


def _highest(api: ApiClient, path: str, sort: str, columns: Iterable[str]) -> list[Record]:
    return list(fetch_page(api, path, Query(sort, True, rows=range(1)), columns).rows.values())


def fetch_suspects(api: ApiClient) -> Suspects:
    """Fetch the queues most likely to be in trouble, which are mostly the fullest.

    A queue with few messages can still be in a redelivery loop, be short of copies or have damaged
    messages. Each of those gets a search of its own if the first page may have missed it.
    """
    queues = _highest(api, "/api/queues", "messages", QUEUE_FIELDS)

    def add_highest(field: str) -> None:
        known = {queue.key for queue in queues}
        others = _highest(api, "/api/queues", field, QUEUE_FIELDS)
        queues.extend(queue for queue in others if queue.number(field) and queue.key not in known)

    if len(queues) == PAGE_SIZE and queues[-1].number("messages"):
        add_highest(rate_path("redeliver"))
    if len(queues) >= PAGE_SIZE and "copies_wanted" in queues[0].fields and _lacks_copies(api):
        add_highest("copies_missing")
    if len(queues) >= PAGE_SIZE and _has_damage(api):
        add_highest("messages_damaged")
    return Suspects(queues, _full_consumers(api, queues))


def _has_damage(api: ApiClient) -> bool:
    return bool(api.get("/api/overview", columns="messages_damaged").get("messages_damaged"))


def _lacks_copies(api: ApiClient) -> bool:
    return any(api.get("/api/overview", columns="cluster").get("cluster", {}).values())


def _full_consumers(api: ApiClient, queues: list[Record]) -> list[Record]:
    """The consumers that are at their prefetch limit.

    Each is given the delivery counts of its queue and its channel, which show whether it is stuck.
    """
    limited = [queue for queue in queues if queue.number("consumers_at_prefetch")]
    if not limited:
        return []
    delivered = "message_stats.deliver_get"
    channels = _highest(api, "/api/channels", "messages_unacknowledged", ("name", delivered))
    by_channel = {channel.raw("name"): channel.raw(delivered) for channel in channels}
    found = []
    for queue in sorted(limited, key=lambda queue: queue.rate("ack"))[:QUEUES_INSPECTED]:
        path = api_path("queues", queue.raw("vhost"), queue.raw("name"))
        for consumer in filter(is_full, Record(optional(api, path)).records("consumer_details")):
            consumer.fields["queue_deliveries"] = queue.raw(delivered)
            channel = consumer.raw("channel_details.name")
            consumer.fields["channel_deliveries"] = by_channel.get(channel)
            found.append(consumer)
    return found


def is_full(consumer: Record) -> bool:
    return 0 < consumer.number("prefetch_count") <= consumer.number("messages_unacknowledged")
