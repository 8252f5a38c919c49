"""The methods that set a channel's mode: confirms, transactions and flow."""

# Compiled with mypyc.

from __future__ import annotations

from typing import TYPE_CHECKING

from pamqp import commands

from amqp_server.frontends.amqp091.transaction import Transaction
from amqp_server.wire import access_class
from amqp_server.wire.errors import not_implemented, precondition_failed
from amqp_server.wire.methods import encode_method

if TYPE_CHECKING:
    from amqp_server.frontends.amqp091.channel import Channel


def select_confirms(channel: Channel, nowait: bool) -> None:
    if channel.transaction is not None:
        raise precondition_failed("cannot switch from tx to confirm mode")
    channel.publishing.confirms.turn_on()
    if not nowait:
        channel.send(encode_method(commands.Confirm.SelectOk))


def select_transactions(channel: Channel) -> None:
    if channel.publishing.confirms.is_on:
        raise precondition_failed("cannot switch from confirm to tx mode")
    channel.transaction = channel.transaction or Transaction(channel)
    channel.send(encode_method(commands.Tx.SelectOk))


def _transaction(channel: Channel) -> Transaction:
    if channel.transaction is None:
        raise precondition_failed("channel is not transactional")
    return channel.transaction


def commit(channel: Channel) -> None:
    reply = encode_method(commands.Tx.CommitOk)
    _transaction(channel).commit(lambda _: channel.send(reply))


def rollback(channel: Channel) -> None:
    channel.reply_after(_transaction(channel).rollback(), encode_method(commands.Tx.RollbackOk))


def flow(channel: Channel, active: bool) -> None:
    if not active:
        raise not_implemented("active=false")
    channel.send(encode_method(commands.Channel.FlowOk, True))


def request_access(channel: Channel, *_: object) -> None:
    """AMQP 0-8 clients ask for a ticket, which nothing checks."""
    channel.send(encode_method(access_class.RequestOk, 1))
