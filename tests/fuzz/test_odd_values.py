"""A bug stops the broker, so no input may reach one. FUZZ_SEEDS=1000 makes a long run."""

import json
import os
from collections import Counter
from contextlib import closing
from random import Random

import pytest
from fuzz import frames
from fuzz.bench import Bench
from fuzz.odd_values import odd_method, odd_request
from pika import spec

from amqp_server.frontends.base import OPEN
from support.api import Api
from support.raw import method_frame

SEEDS = range(int(os.environ.get("FUZZ_SEEDS", "10")))
REOPEN = method_frame(spec.Channel.CloseOk()) + method_frame(spec.Channel.Open())


@pytest.mark.parametrize("seed", SEEDS)
def test_methods_with_odd_values_are_carried_out_or_refused(seed):
    random, bench, clients = Random(seed), Bench(), {}
    for _ in range(1000):
        client = clients.get(number := random.randrange(2))
        if client is None or client.state != OPEN:
            client = clients[number] = frames.connect(bench)
            client.receive(frames.LOGIN)
        elif client.channels[1].is_closing:
            client.receive(REOPEN)
        else:
            client.receive(odd_method(random, 1))
        bench.settle()
        while client.output.size_bytes:
            client.output.consume(sum(map(len, client.output.peek())))
    assert bench.broker.vhosts["/"].counters.publish
    bench.restarted().settle()


@pytest.mark.parametrize("first", SEEDS[::10])
def test_requests_with_odd_values_are_carried_out_or_refused(start_broker, first):
    broker, statuses = start_broker(), Counter()
    for seed in range(first, first + 10):
        random = Random(seed)
        with closing(Api(broker.http_url)) as api:
            for _ in range(200):
                verb, path, body = odd_request(random)
                content = body if isinstance(body, bytes) else json.dumps(body)
                response = api.client.request(verb, broker.http_url + path, content=content)
                assert response.status_code != 500, (seed, broker.log[-3000:])
                statuses[response.status_code] += 1
    assert statuses.keys() >= {200, 201, 204, 400, 404}
    assert broker.restart(kill=True).stop() == 0
