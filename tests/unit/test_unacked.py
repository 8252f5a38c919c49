import random

import pytest

from amqp_server.broker.consuming.unacked import Unacked
from amqp_server.broker.queues.backend import Delivery
from amqp_server.broker.restore import restore_broker
from amqp_server.broker.session import Session
from amqp_server.broker.topology import declare_queue
from amqp_server.persistence.disk import Directory
from amqp_server.persistence.message import Message
from amqp_server.persistence.recovery import open_store
from amqp_server.wire.errors import ChannelError
from amqp_server.wire.tables import NO_ARGUMENTS


@pytest.fixture
def queue(tmp_path):
    broker = restore_broker(open_store(Directory(tmp_path)), 0)
    session = Session(broker.vhosts["/"], broker.users.by_name["guest"], "test")
    return declare_queue(session, "q", False, False, False, NO_ARGUMENTS)


@pytest.mark.parametrize("seed", range(5))
def test_the_sliding_window_behaves_as_a_dict(queue, seed):
    chance, unacked, model, last_tag = random.Random(seed), Unacked(), {}, 0
    for _ in range(20_000):
        roll = chance.random()
        if roll < 0.52 or not model:
            kept = (
                Delivery(queue.backend, 0, Message(b"", b"", b"", 0), False)
                if roll > 0.05
                else None
            )
            last_tag += 1
            assert unacked.add(kept) == last_tag
            model |= {last_tag: kept} if kept else {}
        elif roll < 0.995:
            tag = chance.choice(sorted(model)[-3:])
            assert unacked.pop(tag) is model.pop(tag)
            with pytest.raises(ChannelError):
                unacked.pop(tag)
        else:
            tag = chance.choice([0, *model])
            popped = []
            while (oldest := unacked.oldest()) and (not tag or oldest.tag <= tag):
                popped.append(unacked.pop(oldest.tag))
            assert popped == [model[each] for each in model if not tag or each <= tag]
            if chance.random() < 0.7:
                for delivery in chance.sample(popped, len(popped)):
                    unacked.restore(delivery)
            else:
                model = {each: kept for each, kept in model.items() if tag and each > tag}
        assert unacked.count == len(model)
    assert set(model) <= set(unacked.tags())
    assert unacked.all() == list(model.values())
