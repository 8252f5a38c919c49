"""Who leads a queue, who is in sync, and who should be. Pure functions of what etcd holds."""

from __future__ import annotations

from typing import Final, NamedTuple

from xxhash import xxh3_64_intdigest

EVERY_NODE: Final = 1 << 30
# The states of a node's disk, from best to worst.
WELL: Final = 0
SLOW: Final = 1
HUNG: Final = 2
_QUORUM_COPIES: Final = 3
_PAGE_BITS: Final = 24
_LOCATORS: Final = ("queue-leader-locator", "queue-master-locator")


class Placement(NamedTuple):
    """One etcd key, changed only by compare-and-swap on `revision`.

    Every disk in `in_sync` holds every message that was confirmed and is not settled. It holds
    the transient ones only as long as it is the incarnation named there. A copy is
    *doubted*, and counts for nothing, if its directory has lost data since that incarnation.
    """

    revision: int
    epoch: int
    leader: str
    in_sync: dict[str, int]


class Member(NamedTuple):
    disk: str
    name: str
    incarnation: int
    host: str
    port: int
    is_draining: bool = False
    sound_since: int = 0  # what earlier incarnations had synced may be gone
    disk_state: int = WELL
    lease_s: int = 3


class Suspect(NamedTuple):
    """A node whose link has closed, and whose port then refused a connection."""

    disk: str
    incarnation: int
    revision: int  # of etcd, when it came under suspicion


class CopyRule(NamedTuple):
    copies: int = 1
    names: list[str] | None = None  # of the nodes that should have them
    min_copies: int = 1  # that a confirm needs
    is_balanced: bool = False  # its home is any node, and not the one that declares it


def copy_rule(
    is_replicated: bool, arguments: dict[str, object], policy: dict[str, object]
) -> CopyRule:
    locators = [arguments.get("x-" + key, policy.get(key)) for key in _LOCATORS]
    is_balanced = any(locator not in (None, "client-local") for locator in locators)
    if is_replicated:
        size = arguments.get("x-quorum-initial-group-size")
        copies = size if isinstance(size, int) else _QUORUM_COPIES
        return CopyRule(copies, None, min(copies, 2), is_balanced)
    mode, parameter = policy.get("ha-mode"), policy.get("ha-params")
    if mode == "exactly" and isinstance(parameter, int):
        return CopyRule(parameter, None, 1, is_balanced)
    if mode == "nodes" and isinstance(parameter, list):
        return CopyRule(EVERY_NODE, parameter, 1, is_balanced)
    return CopyRule(EVERY_NODE if mode == "all" else 1, None, 1, is_balanced)


def copies_wanted(rule: CopyRule, known: dict[str, Member]) -> int:
    """Nodes that are away count, until they are forgotten."""
    names = {member.name for member in known.values()}
    possible = names if rule.names is None else names.intersection(rule.names)
    return max(rule.min_copies, min(rule.copies, len(possible)))


def lot(queue_id: str, disk: str) -> int:
    """Orders the nodes differently for each queue, and the same on every node."""
    return xxh3_64_intdigest((queue_id + disk).encode())


def home_for(rule: CopyRule, queue_id: str, declarer: Member, usable: list[Member]) -> Member:
    def preference(member: Member) -> tuple[bool, bool, int, bool, int]:
        is_unnamed = rule.names is not None and member.name not in rule.names
        is_other = not rule.is_balanced and member.disk != declarer.disk
        return (
            is_unnamed,
            member.is_draining,
            member.disk_state,
            is_other,
            lot(queue_id, member.disk),
        )

    return min(usable, key=preference)


def fit_for(rule: CopyRule, usable: list[Member]) -> list[Member]:
    """Those that may have copies. A slow disk will do only where there would be no second copy."""
    allowed = [each for each in usable if rule.names is None or each.name in rule.names]
    well = [each for each in allowed if each.disk_state == WELL]
    return well if len(well) > 1 else [each for each in allowed if each.disk_state != HUNG]


def wanted_disks(
    rule: CopyRule, queue_id: str, leader: str, holders: list[str], usable: list[Member]
) -> list[str]:
    """Where copies should be: first where they are, then spread by the queue's id."""
    if rule.copies == 1:
        return [leader]

    def preference(member: Member) -> tuple[bool, int, bool, int]:
        place = holders.index(member.disk) if member.disk in holders else len(holders)
        return member.disk != leader, place, member.is_draining, lot(queue_id, member.disk)

    fit = sorted(fit_for(rule, usable), key=preference)
    return [member.disk for member in fit][: rule.copies] or [leader]


def heirs(queue_id: str, leader: Member, wanted: list[str], usable: list[Member]) -> list[str]:
    """Who could take over, if the leader should stop leading."""
    must_go = leader.disk not in wanted or leader.is_draining
    able = [
        each
        for each in usable
        if each.disk in wanted and each.disk != leader.disk and not each.is_draining
        if each.disk_state < leader.disk_state or (must_go and each.disk_state != HUNG)
    ]
    able.sort(key=lambda each: (each.disk_state, lot(queue_id, each.disk)))
    return [each.disk for each in able]


def first_page(placement: Placement, salt: str, incarnation: int, next_page: int = 0) -> int:
    """Each leader numbers its pages from an etcd revision, so numbers rise and none is reused.

    But a restored etcd gives out revisions again, and two queues can be merged. So a leader starts
    at a place that `salt` decides, which must be random. That is past its copy's `next_page`.
    """
    revision = max(placement.revision, incarnation)
    offset = lot("", salt) % (1 << (_PAGE_BITS - 1))
    return max(revision, (next_page >> _PAGE_BITS) + 1) << _PAGE_BITS | offset


def doubted(placement: Placement, known: dict[str, Member]) -> set[str]:
    in_sync = placement.in_sync.items()
    return {disk for disk, since in in_sync if disk in known and since < known[disk].sound_since}


def barred(rule: CopyRule, placement: Placement, known: dict[str, Member]) -> set[str]:
    """The doubted copies, unless no other node can have one. Even a stale one may be better."""
    holders = placement.in_sync.keys() & known.keys()
    if rule.copies > 1:
        holders |= {d for d, each in known.items() if rule.names is None or each.name in rule.names}
    return doubted(placement, known) if len(holders) > 1 else set()


def needs_promotion(rule: CopyRule, placement: Placement, known: dict[str, Member]) -> bool:
    """Whether no copy is known to be complete, so that a person has to choose one."""
    holders = placement.in_sync.keys() & known.keys()
    return holders == barred(rule, placement, known)


def promotion(placement: Placement, me: Member) -> Placement:
    return Placement(placement.revision, placement.epoch + 1, me.disk, {me.disk: me.incarnation})


def may_lead(placement: Placement, member: Member, durable: bool) -> bool:
    """After a restart, a leader must be chosen again, unless it has the only in-sync copy."""
    if placement.leader != member.disk:
        return False
    since = placement.in_sync[member.disk]
    is_unrivalled = durable and len(placement.in_sync) == 1
    return since == member.incarnation or (is_unrivalled and since >= member.sound_since)


def evidently_gone(
    me: str, live: dict[str, int], links: dict[str, list[str]], suspects: dict[str, Suspect]
) -> Suspect | None:
    """`links` are those of each linked node. One that has lost several may be the one cut off."""
    unlinked = live.keys() - links.keys() - {me}
    suspect = suspects.get(unlinked.pop()) if len(unlinked) == 1 else None
    if suspect is None or any(suspect.disk in theirs for theirs in links.values()):
        return None
    return suspect if live[suspect.disk] == suspect.incarnation else None


def present(placement: Placement, live: dict[str, int], gone: Suspect | None) -> dict[str, int]:
    """The nodes with a lease, without the suspected one, unless that has led since."""
    if gone is None or (placement.leader == gone.disk and placement.revision > gone.revision):
        return live
    return {disk: incarnation for disk, incarnation in live.items() if disk != gone.disk}


def rightful_leader(
    queue_id: str,
    placement: Placement,
    live: dict[str, int],
    durable: bool,
    unfit: set[str],
    gone: Suspect | None,
) -> str | None:
    """Who should lead, given the incarnations that have a lease. None means that it is down.

    One that seems to be gone only comes last among its equals, since it may be running.
    """
    members = [placement.leader, *sorted(placement.in_sync, key=lambda disk: lot(queue_id, disk))]
    here = present(placement, live, gone)
    members.sort(key=lambda disk: disk not in here)
    complete = [disk for disk in members if live.get(disk) == placement.in_sync[disk]]
    restarted = [disk for disk in members if disk in live and durable and disk not in unfit]
    candidates = complete or restarted
    return candidates[0] if candidates else None


def takeover(placement: Placement, disk: str, live: dict[str, int], min_copies: int) -> Placement:
    """What the rightful leader proposes. It drops the dead at once, to confirm without them."""
    in_sync = placement.in_sync | {disk: live[disk]}
    for member in sorted(placement.in_sync):
        if member not in live and len(in_sync) > min_copies:
            del in_sync[member]
    return Placement(placement.revision, placement.epoch + 1, disk, in_sync)
