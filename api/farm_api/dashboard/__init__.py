"""The dashboard: pages written by Jinja, whose buttons call the same /v1 routes as any other client."""

from flask import Blueprint

from farm_api.dashboard import create, door, frame, pages, words


def blueprint() -> Blueprint:
    whole = Blueprint("dashboard", __name__, template_folder="templates", static_folder="static")
    whole.after_request(frame.protect)
    whole.register_error_handler(Exception, frame.on_error)
    for wording in words.FILTERS:
        whole.add_app_template_filter(wording)
    for part in (door.routes, create.routes, pages.routes):
        whole.register_blueprint(part)
    return whole
