"""`farm render`: submit one job, show its progress, save what it made."""

from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, get_args

import click

from farm.cli.completion import job_ids, lora_names, model_names
from farm.cli.connect import Connection, connect
from farm.cli.estimate import print_estimate
from farm.cli.finishing import Finishing, finishes_a_file
from farm.cli.follow import describe, follow
from farm.cli.output import checked_format, output_option, save
from farm.cli.shots.cells import lora
from farm.cli.shots.sources import is_local
from farm.cli.storyboard.film import Film, is_storyboard, read_film
from farm.cli.terminal import json_option, pairs, print_json, report, say, say_plainly
from farm.client import Client
from farm.client.client import succeeded
from farm.spec.job import Job
from farm.spec.request import Format, Quality


def _source(context: click.Context, option: click.Parameter, value: str | None) -> str | Path | None:
    if value is None or not is_local(value):
        return value
    path = Path(value).expanduser()
    if not path.is_file():
        raise click.BadParameter(f"There is no file '{value}'. Give a file, a URL or a job id.")
    return path


def _inputs(context: click.Context, option: click.Parameter, given: Sequence[str]) -> dict[str, str | Path | None]:
    inputs = {}
    for pair in given:
        name, equals, source = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"'{pair}' is not NAME=SOURCE.")
        inputs[name] = _source(context, option, source)
    return inputs


def _loras(context: click.Context, option: click.Parameter, given: Sequence[str]) -> list[dict[str, Any]]:
    try:
        return list(map(lora, given))
    except ValueError as error:
        raise click.BadParameter(f"{error} Give NAME or NAME:SCALE.") from None


def _seconds(context: click.Context, option: click.Parameter, given: str | None) -> list[float] | None:
    if given is None:
        return None
    if given.casefold() == "none":
        return []
    try:
        return [float(seconds) for seconds in given.split(",")]
    except ValueError:
        raise click.BadParameter("Give seconds with commas between them, such as 2,4.5, or `none`.") from None


def _introduce_model(client: Client, name: str | None) -> str | None:
    """Tell of a model that the user didn't choose, or that the farm has yet to download. Returns its name."""
    for model in client.models():
        wanted = model.default if name is None else model.name == name
        if not wanted:
            continue
        never_loaded = model.card is None
        if name is None or (model.about and never_loaded):
            say_plainly(model.about or f"Using {model.name}.")
        if model.download_gb and never_loaded:
            say(f"Its first use downloads about {model.download_gb:g} GB. `--model demo` needs no download.")
        return model.name
    return name


def _request(options: dict[str, Any]) -> dict[str, Any]:
    """Turn the command's options into the fields of a request."""
    fields = dict(options)
    for name in ("image", "video", "soundtrack"):
        if source := fields.pop(name):
            fields["inputs"] |= {name: source}
    scenes = [{"prompt": prompt, "seconds": seconds} for prompt, seconds in fields["scenes"]]
    fields["scenes"] = scenes or None
    if fields["webhook"]:
        fields["webhook"] = {"url": fields["webhook"]}
    return fields


def _read_storyboard(prompt: str | None) -> Film | None:
    if prompt is None or not is_storyboard(prompt):
        return None
    return read_film(Path(prompt).expanduser(), say_plainly)


def _with_storyboard(fields: dict[str, Any], film: Film) -> dict[str, Any]:
    """The file's fields, less those that an option overrules."""
    if fields["scenes"]:
        raise click.UsageError("The storyboard has the scenes. Leave out --scene.")
    merged = fields | {"prompt": None}
    for name, value in film.request.items():
        if isinstance(value, dict):
            merged[name] = value | (merged.get(name) or {})
        elif merged.get(name) in (None, []):
            merged[name] = value
    return merged


def _after_interrupt(farm: Connection, job: Job | None) -> str:
    """Cancel the job if its farm is about to stop, and say how to go on."""
    if job is None:
        return "Stopped while submitting. `farm jobs list` shows whether the job was accepted."
    fetch = f"`farm jobs download {job.id}`"
    if farm.temporary and job.batch:
        farm.client.cancel_batch(job.batch)
        return f"{job.batch} is canceled, as its farm is stopping. `farm batches retry {job.batch}` would go on."
    if farm.temporary:
        job = farm.client.cancel(job)
    if job.status == "succeeded":
        return f"{job.id} has finished, but is not saved. {fetch} fetches it."
    if job.done:
        return f"{job.id} is {job.status}, as its farm is stopping. `farm jobs retry {job.id}` would go on with it."
    cancel = f"`farm batches cancel {job.batch}`" if job.batch else f"`farm jobs cancel {job.id}`"
    return f"{job.id} goes on in the farm.\n{fetch} fetches it; {cancel} ends it."


@click.command()
@click.argument("prompt", required=False)
@output_option
@click.option(
    "-m", "--model", shell_complete=model_names, help="By default wan2.2-5b with a capable GPU, otherwise demo."
)
@click.option("--seconds", type=float, help="Longer than the model's own clips makes a long video.")
@click.option("--num-frames", "--frames", "num_frames", type=int, help="In place of --seconds.")
@click.option("--fps", type=float)
@click.option("--width", type=int)
@click.option("--height", type=int)
@click.option("--scene", "scenes", type=(str, float), multiple=True, metavar="PROMPT SECONDS", help="Repeat for each.")
@click.option("--hold-colour", is_flag=True, default=None, help="Keep a long scene's colours from drifting.")
@click.option("--image", type=click.Path(), callback=_source, help="Start from this picture: a file, URL or job id.")
@click.option("--video", type=click.Path(), callback=_source, help="Go on from this video: a file, URL or job id.")
@click.option("--soundtrack", type=click.Path(), callback=_source, help="Sound to go under the whole video.")
@click.option(
    "--input", "inputs", multiple=True, callback=_inputs, metavar="NAME=SOURCE", help="Any on the model's card."
)
@click.option("--lora", "loras", multiple=True, callback=_loras, shell_complete=lora_names, metavar="NAME[:SCALE]")
@click.option("--smooth", type=click.FloatRange(1), metavar="FPS", help="Then interpolate it to this frame rate.")
@click.option("--upscale", shell_complete=model_names, metavar="MODEL", help="Then enlarge it with this upscaler.")
@click.option("--source-cuts", callback=_seconds, metavar="S,S,…", help="When --video has cuts, in seconds; or `none`.")
@click.option("--negative-prompt")
@click.option("--num-inference-steps", "--steps", "num_inference_steps", type=int)
@click.option("--guidance-scale", "--guidance", "guidance_scale", type=float)
@click.option("--scheduler", help="One of those on the model's card.")
@click.option("--seed", type=int, help="By default, a random one.")
@click.option("-n", type=int, help="How many outputs.")
@click.option("--gpus", type=int, help="The most that may work on it at once. By default, any idle ones.")
@click.option("--reuse", metavar="JOB", shell_complete=job_ids, help="Take from it the windows that haven't changed.")
@click.option("--quality", type=click.Choice(get_args(Quality)), help="By default, lossless.")
@click.option("--compute-share", type=float, help="With fast: the share of denoiser calls to compute.")
@click.option("--generator-device", type=click.Choice(["cpu", "cuda"]))
@click.option("--format", type=click.Choice(get_args(Format)))
@click.option("--crf", type=int, help="For mp4; lower is better.")
@click.option("--priority", type=int, help="Higher goes first.")
@click.option("--param", "params", multiple=True, callback=pairs, metavar="KEY=VALUE", help="From the model's card.")
@click.option("--previews", type=int, help="How many pictures of the render in progress to link to.")
@click.option("--deadline-seconds", type=float, help="Fail if it isn't done by then.")
@click.option("--metadata", multiple=True, callback=pairs, metavar="KEY=VALUE", help="Kept with the job.")
@click.option("--webhook", metavar="URL", help="Is told when the job ends.")
@click.option("--no-wait", is_flag=True, help="Print the job's id, and leave it to the farm.")
@click.option("--estimate", is_flag=True, help="Say what it would cost, and submit nothing.")
@json_option
def render(output: Path | None, as_json: bool, no_wait: bool, estimate: bool, **options: Any) -> None:
    """Render a prompt, or a storyboard file (YAML, JSON or CSV), and save the result."""
    if no_wait and output:
        raise click.UsageError("--no-wait saves nothing, so it can't go with -o.")
    fields = _request(options)
    film = _read_storyboard(fields["prompt"])
    if film:
        fields = _with_storyboard(fields, film)
    finishing = Finishing(fields.pop("smooth"), fields.pop("upscale"))
    if estimate:
        print_estimate(finishing.first_stage(fields), as_json)
        if finishing.is_wanted and not finishes_a_file(fields):
            say("That leaves out smoothing and upscaling.")
        return
    if not no_wait:
        fields["format"] = checked_format(output, fields["format"])
    with connect(workers=1) as farm:
        if not (finishing.is_wanted and finishes_a_file(fields)):
            fields["model"] = _introduce_model(farm.client, fields["model"])
        job = None
        try:
            with film.naming_the_scene() if film else nullcontext():
                stages = finishing.submit(farm.client, fields)
            job = stages[-1]
            if no_wait:
                say_plainly(farm.idle_note or f"It is {describe(job).rstrip('.')}.")
                report(job, as_json, job.id)
                return
            for earlier in stages[:-1]:
                succeeded(follow(farm.client, earlier))
            job = follow(farm.client, job)
            if as_json:
                print_json(job)
            for path in save(farm.client, succeeded(job), output):
                click.echo(path, err=as_json)
            if film:
                say(f"After a change, add `--reuse {job.id}` to render only what changed.")
        except KeyboardInterrupt:
            say(_after_interrupt(farm, job))
            raise
