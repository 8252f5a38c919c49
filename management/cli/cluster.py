"""`amqp-server cluster`: look at a cluster, and take nodes out of it."""

import time
from datetime import timedelta
from pathlib import Path

import click

from amqp_server.management.cli import options
from amqp_server.management.cli.api import Api, ApiGroup, Exit, Failure, located
from amqp_server.management.cli.empty_values import NonEmptyPath
from amqp_server.management.cli.output import (
    Columns,
    Item,
    counted,
    print_json,
    progress,
    say,
    show,
)
from amqp_server.management.cli.status import fail_if_down, node_trouble
from amqp_server.management.client import Refused, api_path

_QUEUE_FIELDS = (
    "vhost,name,node,state,reason,synchronised_slave_nodes,syncing,copies_missing,offered_by"
)
_QUEUES_NAMED = 20


def _state(node: Item) -> str:
    if "uptime" not in node:
        return "not answering" if node["running"] else "down"
    return "drained" if node.get("being_drained") else "running"


def _trouble(node: Item) -> list[str]:
    found = [f"no link to {name}" for name in node.get("partitions", [])]
    found += ["memory alarm"] * bool(node.get("mem_alarm"))
    found += ["disk alarm"] * bool(node.get("disk_free_alarm"))
    return found + node_trouble(node)


def _is_short(queue: Item) -> bool:
    return bool(queue.get("copies_missing") or queue["state"] != "running")


def _lack(queue: Item) -> str:
    syncing = ", ".join(each["node"] for each in queue.get("syncing", []))
    short = f"{queue.get('copies_missing')} short" + (f"; syncing to {syncing}" if syncing else "")
    lacks = [queue.get("reason") or short] if _is_short(queue) else []
    lacks += [f"lacks messages that {name} holds" for name in queue.get("offered_by", [])]
    return "; ".join(lacks)


_NODE_COLUMNS: Columns = {
    "node": "name",
    "state": _state,
    "up": lambda node: timedelta(seconds=node["uptime"] // 1000) if "uptime" in node else None,
    "leads": "queues_led",
    "connections": "sockets_used",
    "trouble": _trouble,
}
_QUEUE_COLUMNS: Columns = {
    "vhost": "vhost",
    "queue": "name",
    "state": "state",
    "leader": "node",
    "mirrors": "synchronised_slave_nodes",
    "copies": _lack,
}


def _delay_queues(api: Api) -> list[Item]:
    return [
        exchange["delays"] | {"vhost": exchange["vhost"], "name": f"{exchange['name']} (delays)"}
        for exchange in api.get(api_path("exchanges"), columns="vhost,name,delays")
        if "delays" in exchange
    ]


cluster = ApiGroup("cluster", help="Try out a cluster, see how it is, and take nodes out of it.")


@cluster.command(cls=click.Command)
@click.option("--nodes", type=click.IntRange(1, 9), default=3, show_default=True)
@click.option(
    "--port", type=click.IntRange(0, 65000), default=5672, help="For AMQP.  [default: 5672]"
)
@click.option("--http-port", type=click.IntRange(0, 65000), default=15672, help="[default: 15672]")
@click.option("--data-dir", type=NonEmptyPath(file_okay=False), help="Keep data here.")
def dev(nodes: int, port: int, http_port: int, data_dir: Path | None) -> None:
    """Run etcd and several nodes on this machine, until Ctrl-C.

    The ports are the first node's, and each further node takes the next; 0 takes any free ones.
    Without --data-dir, all data is deleted at the end.
    """
    from amqp_server.management import dev_cluster  # not for the other commands

    try:
        dev_cluster.run_cluster(nodes, port, http_port, data_dir, say)
    except (dev_cluster.DevError, OSError) as error:
        raise Failure(str(error)) from None


@cluster.command()
@options.json_option
def status(api: Api, as_json: bool) -> None:
    """Show the nodes, and the queues that are down, short of copies or lacking messages.

    Exits with 7 while a queue is down, or etcd's keys have yet to be rebuilt.
    """
    overview = api.overview()
    if "cluster" not in overview:
        raise Failure(f"the broker at {api.url} is not a node of an amqp-server cluster")
    nodes = api.fetch("nodes")
    try:
        queues = api.get(api_path("queues"), columns=_QUEUE_FIELDS)
        delays = _delay_queues(api)
    except Refused:
        if not overview["cluster"].get("etcd_loss"):
            raise
        queues, delays = [], []  # a node that waits to start can't list them
    ailing = [it for it in queues + delays if _is_short(it) or it.get("offered_by")]
    if as_json:
        print_json({"name": overview["cluster_name"], "nodes": nodes, "queues_in_trouble": ailing})
    else:
        show(nodes, _NODE_COLUMNS, False, "nodes")
        say("")
        if ailing:
            show(ailing, _QUEUE_COLUMNS, False, "queues")
        elif not overview["cluster"].get("etcd_loss"):
            say(f"{counted(len(queues), 'queue')}, and none is down or short of copies.")
    fail_if_down(overview, sum(each["state"] == "down" for each in ailing))


def _name_queues(heading: str, queues: list[Item], err: bool = True) -> None:
    say(heading, err=err)
    for queue in queues[:_QUEUES_NAMED]:
        place = located(queue.get("kind", "queue"), queue["name"], queue["vhost"])
        lack = f": may be missing {queue['may_be_missing']}" if "may_be_missing" in queue else ""
        obstacle = f": {queue['obstacle']}" if queue.get("obstacle") else ""
        say(f"  {place}{lack}{obstacle}", err=err)
    if len(queues) > _QUEUES_NAMED:
        say(f"  and {len(queues) - _QUEUES_NAMED:,} more", err=err)


def _is_draining(answer: Item) -> bool:
    return bool(answer["moving"]) or any(not it["obstacle"] for it in answer.get("offering", []))


@cluster.command()
@click.argument("node", type=options.NAME)
@click.option("--undo", is_flag=True, help="Let it lead new queues again, as a restart does.")
@click.option("--timeout", type=options.Seconds(0), default=600, help="In seconds.  [default: 600]")
def drain(api: Api, node: str, undo: bool, timeout: float) -> None:
    """Hand a node's queues over to their mirrors, before maintenance. Its clients stay.

    Fails if stopping the node would then stop a queue, or strand messages that a leader lacks.
    """
    path, deadline = api_path("nodes", node, "drain"), time.monotonic() + timeout
    if undo:
        api.request("DELETE", path)
        say(f"Node '{node}' is no longer drained.")
        return
    with progress("Handing over"):
        answer = api.request("POST", path)
        while _is_draining(answer) and time.monotonic() <= deadline:
            answer = api.request("POST", path)
    if answer["moving"]:
        waiting = counted(len(answer["moving"]), "queue")
        raise Failure(f"no mirror is in sync yet for {waiting}", Exit.TIMED_OUT)
    if offering := answer.get("offering"):
        _name_queues("It has yet to give these their messages:", offering)
        code = Exit.TIMED_OUT if _is_draining(answer) else Exit.FAILED
        raise Failure(f"node '{node}' may hold messages that their leader has never seen", code)
    if answer["staying"]:
        _name_queues("These have too few copies elsewhere, and would stop:", answer["staying"])
        stopping = counted(len(answer["staying"]), "queue")
        raise Failure(f"node '{node}' is drained, but stopping it would stop {stopping}")
    say(f"Drained node '{node}'.")


@cluster.command()
@click.argument("node", type=options.NAME)
@options.yes_option
def promote(api: Api, node: str, yes: bool) -> None:
    """Go on with a node's copies of the queues that are down."""
    path = api_path("nodes", node, "promote")
    if not (queues := api.request("POST", path, dry_run="true")["queues"]):
        raise Failure(
            f"node '{node}' has no copy of a queue that is down; delete those that no node has"
        )
    _name_queues(f"Node '{node}' can go on with these:", queues)
    options.confirm("Promote them? Other copies add what they have once their nodes run.", yes)
    promoted = api.request("POST", path)["queues"]
    say(f"Node '{node}' now leads {counted(len(promoted), 'more queue')}.")


@cluster.command()
@click.argument("node", type=options.NAME)
@click.option("--force", is_flag=True, help="Even if it holds messages that a leader lacks.")
@options.yes_option
def forget(api: Api, node: str, force: bool, yes: bool) -> None:
    """Remove a stopped node for good, with the queues that only it has."""
    path, query = api_path("nodes", node), {"force": "true"} if force else {}
    plan = api.request("DELETE", path, None, dry_run="true", **query)
    if plan["queues"]:
        heading = "No other node has these, so they go too, with their messages:"
        _name_queues(heading, plan["queues"])
    options.confirm(f"Forget node '{node}'? It can't start on its data directory as it is.", yes)
    outcome = api.request("DELETE", path, None, **query)
    say(f"Forgot node '{node}', and deleted {counted(len(outcome['queues']), 'queue')}.")
    if "kept" in outcome:
        heading = "Another node may have copies of these. They are down until `cluster promote`:"
        _name_queues(heading, outcome["kept"], err=False)
