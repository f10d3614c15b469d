"""The dashboard: pages written by Jinja, whose buttons call the same /v1 routes as any other client."""

from flask import Blueprint

from farm_api.dashboard import create, filters, layout, pages, sign_in


def blueprint() -> Blueprint:
    whole = Blueprint("dashboard", __name__, template_folder="templates", static_folder="static")
    whole.after_request(layout.protect)
    whole.register_error_handler(Exception, layout.on_error)
    for wording in filters.FILTERS:
        whole.add_app_template_filter(wording)
    for part in (sign_in.routes, create.routes, pages.routes):
        whole.register_blueprint(part)
    return whole
