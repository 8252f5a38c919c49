"""The root command. A subcommand's module loads only when it is used, to keep the start quick."""

import pkgutil
import signal

import click

from amqp_server import __version__

# Each subcommand, with its module in this package and its line in the help.
COMMANDS = {
    "serve": ("serve", "Run the broker."),
    "monitor": ("monitor", "Watch and steer a broker, live."),
    "status": ("status", "Show a broker's health and totals."),
    "publish": ("publish", "Send messages."),
    "consume": ("consume", "Take messages from a queue and print them."),
    "explain": ("trace", "Draw the route that a message would take."),
    "tail": ("trace", "Show an exchange's live traffic."),
    "queue": ("queues", "Manage queues; peek at, move and redrive their messages."),
    "exchange": ("exchanges", "List, declare and delete exchanges."),
    "binding": ("exchanges", "List, declare and delete bindings."),
    "subscription": ("queues", "List and delete durable subscriptions."),
    "connection": ("status", "List and close client connections."),
    "user": ("accounts", "Manage users."),
    "vhost": ("accounts", "Manage virtual hosts."),
    "permission": ("rules", "Manage what each user may do."),
    "policy": ("rules", "Manage policies."),
    "definitions": ("definitions", "Export and import everything but the messages."),
    "cluster": ("cluster", "Try out a cluster, see how it is, drain, promote and forget nodes."),
    "data": ("data", "Check, repair or back up a data directory."),
    "migrate": ("migrate", "Move in from a running RabbitMQ."),
    "perf": ("perf", "Put load on any AMQP broker, and measure it."),
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        if cmd_name == "serve":  # ignore SIGHUP from the start, also during the slow imports
            signal.signal(signal.SIGHUP, signal.SIG_IGN)
        module, _ = COMMANDS[cmd_name]
        command: click.Command = pkgutil.resolve_name(
            f"amqp_server.management.cli.{module}:{cmd_name}"
        )
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in COMMANDS.items()])


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="amqp-server")
def main() -> None:
    """An AMQP 0-9-1 broker, and the tools to run it."""
