"""The dashboard: pages written by Jinja, whose buttons call the same /v1 routes as any other client."""

from flask import Blueprint
from werkzeug.exceptions import NotFound

from farm_api.dashboard import accounts, batches, create, filters, job_lists, job_page, layout, models, sign_in, workers


def blueprint() -> Blueprint:
    dashboard = Blueprint("dashboard", __name__, template_folder="templates", static_folder="static")
    dashboard.after_request(layout.protect)
    dashboard.register_error_handler(Exception, layout.on_error)
    dashboard.app_errorhandler(NotFound)(layout.on_unknown_address)
    for template_filter in filters.FILTERS:
        dashboard.add_app_template_filter(template_filter)
    for pages in (sign_in, create, job_lists, job_page, batches, models, workers, accounts):
        dashboard.register_blueprint(pages.routes)
    return dashboard
