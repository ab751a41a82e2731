from diffattn_cli.app import app

app(prog_name="diffattn")
