"""Writes a run's recipe as a Flower app. The app's code is that of the installed fedjax_dp."""

from fedjax_dp import __version__, files
from fedjax_dp.aliases import Json, PathLike
from fedjax_dp.errors import log
from fedjax_dp.exporting import FORMAT_VERSION
from fedjax_dp.federation import recipes

_APP = '''"""Trains recipe.json. Every machine needs fedjax_dp with its `flower` extra."""

from pathlib import Path

from fedjax_dp.federation import flower

server = flower.server_app(Path(__file__).with_name("recipe.json"))
client = flower.client_app()
'''
_PROJECT = """[project]
name = "fedjax-dp-app"
version = "{version}"
description = "Trains a recipe of fedjax_dp on the nodes' own data."
license = "Apache-2.0"
dependencies = []  # Flower would fetch these by name. Install fedjax_dp yourself instead.

[tool.flwr.app]
publisher = "fedjaxdp"

[tool.flwr.app.components]
serverapp = "fedjax_dp_app:server"
clientapp = "fedjax_dp_app:client"

[tool.flwr.app.config]
workdir = ""  # The run folder, on the server's machine.
nodes = {nodes}  # So many must connect and pass their check before a round is asked.
timeout = 3600  # The seconds that a node has for its check, and for a round.
model.weights = ""  # The server's copy of the pretrained weights, if the recipe names none.
"""
_NGINX = """# The sites' way in to the SuperLink. It passes on the routes for nodes, and no others:
# the rest of the SuperLink's port starts apps at every site, and asks nobody for a key.
# Copy this file beside server.pem and server.key, and run: nginx -p THAT_FOLDER -c nginx.conf
daemon off;
pid nginx.pid;
error_log stderr;
events {}

http {
    access_log off;
    client_body_temp_path nginx_temp;
    proxy_temp_path nginx_temp;
    fastcgi_temp_path nginx_temp;
    scgi_temp_path nginx_temp;
    uwsgi_temp_path nginx_temp;

    server {
        listen 8443 ssl;
        ssl_certificate server.pem;
        ssl_certificate_key server.key;
        ssl_protocols TLSv1.3;

        # Flower sends chunks of 5 MB. Unbuffered, no answer is written to this disk.
        client_max_body_size 16m;
        proxy_http_version 1.1;
        proxy_request_buffering off;
        proxy_buffering off;

        # The path is written anew, so the SuperLink sees the very one that was checked here.
        location ~ ^/v1/fleet/([a-z-]+)$ {
            proxy_pass https://127.0.0.1:8000/v1/fleet/$1;
        }
        location / {
            return 403;
        }
    }
}
"""


def app_of(run: PathLike) -> tuple[dict[str, bytes], Json, str]:
    """Makes the Flower app that repeats a run on the data of real sites.

    Args:
        run: the folder of a finished run.

    Returns:
        The app's files by name, what export.json says of it, and the recipe's digest.
    """
    recipe = recipes.of_run(run)
    log.info("Exporting a recipe with %s.", recipe.guarantee.terms)
    contents = {
        "pyproject.toml": _PROJECT.format(version=__version__, nodes=recipe.silos).encode(),
        "fedjax_dp_app.py": _APP.encode(),
        "nginx.conf": _NGINX.encode(),
        "recipe.json": files.json_bytes(recipe.content),
    }
    description = {
        "format_version": FORMAT_VERSION,
        "class_names": recipe.classes,
        "multi_label": recipe.multi_label,
        "weights_digest": recipe.weights_digest,
        "privacy": recipe.guarantee.to_row(),
    }
    return contents, description, recipe.digest
