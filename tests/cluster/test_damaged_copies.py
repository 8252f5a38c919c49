"""A copy that has lost messages, by damage or by being put back, must not cost the others any."""

import shutil

import pytest

from support.amqp import QUORUM, Consumer, channel_error, drain_bodies, publish, pump_until
from support.operating import PATIENCE_S, connect, gather, run
from support.waiting import wait_until

BODIES = [b"%04d" % number * 10_000 for number in range(10)]


def damage(node, text):
    [path] = [
        each
        for pattern in ("pages-*", "journal-*")
        for each in node.data_dir.glob(pattern)
        if text in each.read_bytes()
    ]
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(text))
        file.write(b"?")


def put_back(node, folder):
    shutil.rmtree(node.data_dir)
    shutil.copytree(folder, node.data_dir)


def give_to_n1(three, queue):
    three.holders(queue, 3)
    for verb in three.api().post, three.api().delete:
        for name in "n2", "n3":
            verb("nodes", name, "drain")
    assert three.holders(queue, 3)[0] is three.named("n1")


def reason(three, queue):
    return three.wait_for(queue, lambda it: it["state"] == "down")["reason"]


@pytest.mark.parametrize("loss", ["repaired", "restored", "put back"])
def test_a_copy_that_lost_messages_waits_for_a_complete_one_and_catches_up(three, tmp_path, loss):
    n1, n2, _ = three.nodes
    queue = three.declare(n1, "nodes", ["n1", "n2"])
    bodies = [queue.encode() + body for body in BODIES]
    publish(connect(n1), queue, *bodies[:3], delivery_mode=2)
    if loss == "restored":
        run("data", "backup", "--data-dir", n1.data_dir, tmp_path / "old")
    elif loss == "put back":
        n1.stop()
        shutil.copytree(n1.data_dir, tmp_path / "old")
        n1.start()
        three.holders(queue, 2)
    publish(connect(n1), queue, *bodies[3:], delivery_mode=2)
    three.crash_all()
    if loss == "repaired":
        damage(n1, bodies[4])
        run("data", "repair", "--data-dir", n1.data_dir)
    else:
        put_back(n1, tmp_path / "old")
    n1.start().restart(kill=True)  # the doubt outlasts the run that first had it
    assert "its node n2 is away" in reason(three, queue)
    three.mend()
    assert three.holders(queue, 2) == [n2, n1]
    n2.stop()
    assert drain_bodies(connect(n1), queue) == bodies


def test_with_no_complete_copy_a_person_chooses_and_a_queue_with_one_copy_goes_on(three, tmp_path):
    n1, n2, _ = three.nodes
    plain, mirrored = three.declare(n1), three.declare(n1, "nodes", ["n1", "n2"])
    for queue in plain, mirrored:
        publish(connect(n1), queue, b"saved", delivery_mode=2)
    run("data", "backup", "--data-dir", n1.data_dir, tmp_path / "old")
    publish(connect(n1), mirrored, b"later", delivery_mode=2)
    n2.stop()
    publish(connect(n1), mirrored, b"only on n1", delivery_mode=2)
    n1.stop()
    put_back(n1, tmp_path / "old")
    three.mend()
    assert drain_bodies(connect(n2), plain) == [b"saved"]
    with channel_error(404, "restore of n1", "cluster promote"):
        connect(n2).basic_get(mirrored)
    assert "has no copy" in run("cluster", "promote", "n3", "--url", n1.http_url, code=1)
    assert mirrored in run("cluster", "promote", "n2", "--url", n1.http_url)
    assert three.holders(mirrored, 2) == [n2, n1]
    assert drain_bodies(connect(n1), mirrored) == [b"saved", b"later"]


def test_a_leader_that_finds_damage_is_healed_by_a_mirror_or_else_mirrors_the_rest(three):
    n1, n2, n3 = three.nodes
    quorum, plain = three.declare(n1, arguments=QUORUM), three.declare(n1)
    for queue in quorum, plain:
        publish(connect(n1), queue, *[queue.encode() + each for each in BODIES], delivery_mode=2)
    n1.stop()
    for queue in quorum, plain:
        damage(n1, queue.encode() + BODIES[4])
    n1.start()
    give_to_n1(three, quorum)
    consumer = Consumer(connect(n3), quorum)
    pump_until(consumer.channel.connection, lambda: len(set(consumer.bodies)) == len(BODIES))
    consumer.channel.close()
    give_to_n1(three, quorum)
    assert drain_bodies(connect(n2), quorum) == [quorum.encode() + each for each in BODIES]

    three.set_policy(plain, "all")
    wait_until(lambda: f"'{plain}' in vhost '/' is damaged here" in n1.log, PATIENCE_S)
    three.holders(plain, 3)
    n1.stop()
    intact = BODIES[:3] + BODIES[6:]  # three share a checksum
    assert drain_bodies(connect(n2), plain) == [plain.encode() + each for each in intact]


def test_a_repair_that_loses_the_identity_too_does_not_pass_its_loss_off_as_settled(own_three):
    n1, n2, _ = own_three.nodes
    queue = own_three.declare(n1, arguments=QUORUM)
    publish(connect(n1), queue, *BODIES, delivery_mode=2)
    own_three.nodes[2].stop()  # a change of the in-sync set makes n1 store what it has seen
    own_three.holders(queue, 2)
    own_three.mend()
    own_three.holders(queue, 3)
    own_three.crash_all()
    damage(n1, BODIES[4])
    [journal] = [it for it in n1.data_dir.glob("journal-*") if b"has_joined" in it.read_bytes()]
    journal.write_bytes(journal.read_bytes().replace(b"has_joined", b"?as_joined"))
    said = run("data", "repair", "--data-dir", n1.data_dir)
    n1.start()
    own_three.wait_for(queue, lambda it: it["state"] == "down")
    run("cluster", "promote", "n1", "--url", n1.http_url)
    for node in own_three.nodes[1:]:
        node.start()
    own_three.holders(queue, 3)
    gather(n2, queue, BODIES)
    assert "identity" in said
