"""The control methods that an open channel accepts, by method index."""

from collections.abc import Callable

from pamqp.commands import Basic, Channel, Confirm, Exchange, Queue, Tx

from amqp_server.frontends.amqp091 import basic_methods, mode_methods, topology_methods
from amqp_server.wire import access_class
from amqp_server.wire.methods import has_nowait

HANDLERS: dict[int, Callable[..., None]] = {
    access_class.Request.index: mode_methods.request_access,
    Channel.Flow.index: mode_methods.flow,
    Confirm.Select.index: mode_methods.select_confirms,
    Tx.Select.index: mode_methods.select_transactions,
    Tx.Commit.index: mode_methods.commit,
    Tx.Rollback.index: mode_methods.rollback,
    Exchange.Declare.index: topology_methods.declare_exchange,
    Exchange.Delete.index: topology_methods.delete_exchange,
    Exchange.Bind.index: topology_methods.bind_exchange,
    Exchange.Unbind.index: topology_methods.unbind_exchange,
    Queue.Declare.index: topology_methods.declare_queue,
    Queue.Bind.index: topology_methods.bind_queue,
    Queue.Unbind.index: topology_methods.unbind_queue,
    Queue.Purge.index: topology_methods.purge_queue,
    Queue.Delete.index: topology_methods.delete_queue,
    Basic.Qos.index: basic_methods.qos,
    Basic.Consume.index: basic_methods.consume,
    Basic.Cancel.index: basic_methods.cancel,
    Basic.Get.index: basic_methods.get,
    Basic.Recover.index: basic_methods.recover,
    Basic.RecoverAsync.index: basic_methods.recover_async,
}
_CHANGES = {
    Exchange.Declare.index,
    Exchange.Delete.index,
    Exchange.Bind.index,
    Exchange.Unbind.index,
    Queue.Declare.index,
    Queue.Bind.index,
    Queue.Delete.index,
}


def is_nowait_change(index: int, arguments: bytes) -> bool:
    return index in _CHANGES and has_nowait(index, arguments)
