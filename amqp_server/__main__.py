from amqp_server.management.cli.main import main

main(prog_name="amqp-server")
