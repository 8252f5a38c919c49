"""A script can tell from a command's exit code that a queue has stopped, or is about to."""

from support.amqp import QUORUM
from support.operating import connect, run


def test_a_drain_fails_if_stopping_the_node_would_stop_a_queue(own_three):
    n1, n2, n3 = own_three.nodes
    drain = "cluster", "drain", "n1", "--url", n2.http_url
    owner = connect(n1)
    exclusive = owner.queue_declare("", exclusive=True).method.queue
    mirrored, quorum = own_three.declare(n1, "all"), own_three.declare(n1, arguments=QUORUM)

    def named_by_failure(*queues):
        output = run(*drain, code=1)
        return [queue for queue in queues if queue in output]

    run(*drain)
    run(*drain, "--undo")
    plain = own_three.declare(n1)
    assert named_by_failure(exclusive, mirrored, quorum, plain) == [plain]
    owner.queue_delete(plain)
    n3.stop()
    for queue in mirrored, quorum:
        own_three.holders(queue, 2)
    assert named_by_failure(exclusive, mirrored, quorum) == [quorum]


def test_status_exits_with_7_while_a_queue_is_down(three):
    n1, n2, _ = three.nodes
    queue = three.declare(n1)
    commands = [["status"], ["cluster", "status"], ["cluster", "status", "--json"]]
    n1.stop()
    three.wait_for(queue, lambda it: it["state"] == "down")
    for words in commands:
        run(*words, "--url", n2.http_url, code=7)
    three.mend()
    three.holders(queue, 1)
    for words in commands:
        run(*words, "--url", n2.http_url)
