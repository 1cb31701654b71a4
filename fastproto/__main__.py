from fastproto.cli import app

app(prog_name="fastproto")
