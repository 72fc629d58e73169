"""The `%ec2` and `%%remote` magics."""

import ast
import contextlib
import itertools
import types
from functools import partial
from typing import TYPE_CHECKING, Any, TypeGuard

from dlnb.core.errors import BadType, BadValue, Error, Failed, suggest
from dlnb.core.events import Noted
from dlnb.ui.magics.magic import Magic
from dlnb.ui.magics.magic_line import Flag, is_variable, parse
from dlnb.ui.magics.split_words import split_words

if TYPE_CHECKING:
    from dlnb.workers.cluster import Cluster

_ABOUT_EC2 = """
Launch EC2 workers that end themselves when idle or out of time.
One that holds results stops, and keeps its disk until you fetch them.

    %ec2 [flags]                  the launch form, with prices and checks
    %ec2 launch TYPE [flags]      launch without the form
    %ec2 list                     all clusters that are up or stopped, in every region used
    %ec2 attach NAME              open a cluster in this kernel, and start it if it has stopped
    %ec2 extend NAME TIME         move the end that --max-time set
    %ec2 terminate NAME           fetch its results, end it, and remove its group and keys

The cluster has run, submit, jobs, put, get and terminate. %%remote runs a cell on it.
From plain Python, use dlnb.workers.ec2. dlnb.workers.local(2) needs no AWS account.
"""
_LAUNCH = (
    Flag("count", "value", "N", "How many instances. Default: 1."),
    Flag("name", "literal", "NAME", "Default: made from the type, so that the same line gives the same cluster."),
    Flag("spot", "switch", "", "Cheaper, but AWS may take it back. A job gets SIGTERM first."),
    Flag("idle", "literal", "TIME", "End after this long without work. Default: 30m."),
    Flag("max_time", "literal", "TIME", "End after this long in any case. Default: 8h."),
    Flag("profile", "literal", "NAME", "One of your AWS profiles."),
    Flag("region", "literal", "NAME", "Default: the profile's. For list, also all."),
    Flag("disk", "literal", "SIZE", "Default: 100GB, or the image's size plus 50GB."),
    Flag("image", "literal", "AMI", "Default: Ubuntu, with NVIDIA's driver where there is a GPU."),
    Flag("subnet", "literal", "ID", "Default: the default VPC's, in a zone that has room."),
    Flag("private", "switch", "", "No public address. Connect through your VPN."),
    Flag("allow_from", "literal", "CIDR", "The addresses that may connect. Default: this machine's address."),
    Flag("instance_profile", "literal", "NAME", "The workers' IAM role, as for S3."),
    Flag("requirements", "literal", "FILE", "A file, packages with commas, or {a list}."),
    Flag("env", "value", "DICT", "Variables for all work. They are kept out of logs and records."),
    Flag("out", "literal", "NAME", "The variable that gets the cluster. Default: cluster."),
)
_FETCH = Flag("fetch", "switch", "on|off", "For terminate: fetch the results first. Default: on.", ("on", "off"))
# Each command's words, and the flags that it takes.
_COMMANDS = {
    "launch": (("type",), [flag.keyword for flag in _LAUNCH]),
    "list": ((), ["profile", "region"]),
    "attach": (("name",), ["out"]),
    "extend": (("name", "time"), []),
    "terminate": (("name",), ["profile", "region", "fetch"]),
}

_ABOUT_REMOTE = """
Run this cell on every worker of a cluster.

    %%remote CLUSTER [flags]      a cluster, or its name

The cell sees the notebook's functions, classes and modules, and the variables named by --in.
What it defines stays on the workers for the next %%remote cell. An interrupt stops it there.
From plain Python, use cluster.run. For work that outlives the kernel, use cluster.submit.
"""
_REMOTE = (
    Flag("in", "several", "NAMES", "Variables to send."),
    Flag("out", "several", "NAMES", "Variables to fetch. From several ranks each is a list by rank."),
    Flag("per_gpu", "switch", "", "One process for each GPU, and not for each worker."),
)
_cells = itertools.count(1)


def _ec2(shell: Any, line: str, cell: str | None, scope: dict[str, Any] | None) -> Any:
    __tracebackhide__ = True
    names = {**shell.user_ns, **(scope or {})}
    with EC2.errors(f"\nUsage: %ec2 [{'|'.join(_COMMANDS)}] ... %ec2? tells more."):
        if cell is not None:
            raise BadValue("%ec2 takes one line. %%remote runs a cell on the workers.")
        command, options = _read(line, names)
        out = options.pop("out", "cluster")
        if not is_variable(out):
            raise BadValue(f"`out` takes a variable's name; got {out!r}.")
    with EC2.errors():
        return _run_command(command, options, out, shell.user_ns)


def _read(line: str, names: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """Parses a line of `%ec2`. A command's positional words are literals, so they are parsed as flags."""
    given = split_words(line)
    command = given.pop(0) if given and not given[0].startswith("-") else ""
    if command and command not in _COMMANDS:
        hint = f" Did you mean launch {command}?" if "." in command else suggest(command, _COMMANDS)
        raise BadValue(f"There is no command {command}.{hint}")
    needed, keywords = _COMMANDS[command] if command else ((), _COMMANDS["launch"][1])
    flags = {flag.keyword: flag for flag in (*_LAUNCH, _FETCH) if flag.keyword in keywords}
    options: dict[str, Any] = {}
    for word in needed:
        if not given or given[0].startswith("-"):
            raise BadValue(f"{word.upper()} is missing: %ec2 {command} {' '.join(needed).upper()}")
        text = given.pop(0)
        options |= parse(f"--{word} {text}", (), [Flag(word, "literal", "", "")], names)[1]
        if word == "name" and _is_cluster(named := names.get(text, options[word])):
            options[word] = named._record.id
    return command, options | parse(" ".join(given), (), list(flags.values()), names)[1]


def _is_cluster(thing: Any) -> TypeGuard["Cluster"]:
    return (type(thing).__module__, type(thing).__name__) == ("dlnb.workers.cluster", "Cluster")


def _run_command(command: str, options: dict[str, Any], out: str, names: dict[str, Any]) -> Any:
    from dlnb.workers import api, view
    from dlnb.workers.launch import find_clusters
    from dlnb.workers.widgets import cell

    if command == "list":
        return find_clusters.shown(**options)
    if command == "":
        return cell.form(options, out, names)
    if command in ("launch", "attach"):
        names[out] = api.ec2(**options) if command == "launch" else api.attach(**options)
        cell.panel(names[out], out)
        return names[out]
    with view.showing() as emit:
        cluster = find_clusters.named(options["name"], emit, options.get("profile"), options.get("region"))
        if command == "extend":
            return cluster._extend(options["time"], emit)
        cluster._terminate(emit, options.get("fetch", True))
        return emit(Noted(f"{cluster.name} is terminated."))


def _remote(shell: Any, line: str, cell: str | None, scope: dict[str, Any] | None) -> None:
    __tracebackhide__ = True
    from dlnb.ui.magics.cell_code import compiling

    names = {**shell.user_ns, **(scope or {})}
    with REMOTE.errors("\nUsage: %%remote CLUSTER [flags] above a cell. %%remote? lists the flags."):
        if cell is None:
            raise BadValue("%%remote takes two percent signs, and the cell below it.")
        (cluster,), options = parse(_with_name_quoted(line, names), ("CLUSTER",), _REMOTE, names)
        if not (_is_cluster(cluster) or isinstance(cluster, str)):
            raise BadType(f"CLUSTER is a {type(cluster).__name__}. Get one from %ec2 or dlnb.workers.local(2).")
        for name in options.get("in", ()):
            if name not in names:
                hint = suggest(name, names) or " Run the cell that defines it."
                raise BadValue(f"--in: {name} is not defined.{hint}")
    title = f"<remote cell {next(_cells)}>"
    with compiling(shell):
        code = "\n" + shell.transform_cell(cell)  # So that lines keep their numbers.
        compile(code, title, "exec")
    with REMOTE.errors():
        try:
            shell.user_ns.update(_run_cell(cluster, title, code, names, options))
        except Failed as error:
            if (missing := vars(error).get("missing")) in names:
                error.add_note(f"The notebook has a {missing}. Send it with --in {missing}.")
            raise


def _with_name_quoted(line: str, names: dict[str, Any]) -> str:
    """Quotes the first word if it is a cluster's name and not a variable."""
    from dlnb.workers.state import cluster_record

    first = "".join(line.split()[:1])
    return line.replace(first, repr(first), 1) if first and first not in names and cluster_record.named(first) else line


def _run_cell(
    cluster: "Cluster | str", title: str, code: str, names: dict[str, Any], options: dict[str, Any]
) -> dict[str, Any]:
    from dlnb.workers import view
    from dlnb.workers.agent.cells import run_cell, show_figures_of_failed_cell
    from dlnb.workers.calls import local_modules
    from dlnb.workers.launch import find_clusters
    from dlnb.workers.protocol.events import Printed

    given, wanted = {name: names[name] for name in options.get("in", ())}, options.get("out", [])
    args = (title, code, given, _definitions(code, names), wanted)
    with view.showing() as emit:
        cluster = find_clusters.attach(cluster, emit) if isinstance(cluster, str) else cluster
        imports, per_gpu = local_modules.imported_by_text(code), options.get("per_gpu", False)
        try:
            results = cluster._call(run_cell, args, per_gpu, emit, imports)
        except Failed:
            with contextlib.suppress(Error):  # The cell's own error is the one to raise.
                cluster._call(show_figures_of_failed_cell, (), per_gpu, emit)
            raise
        results = [each or (None, {}) for each in results]
        for rank, (shown, _) in enumerate(results):
            if shown is not None:
                emit(Printed("stdout", f"[{rank}] " * (len(results) > 1) + shown + "\n"))
        own = [variables for _, variables in results]
        found = {name: [each.get(name) for each in own] for name in wanted if any(name in each for each in own)}
        if absent := ", ".join(name for name in wanted if name not in found):
            emit(Noted(f"No worker has a variable {absent}, so the notebook's, if any, is unchanged.", warning=True))
        if found and len(results) > 1:
            emit(Noted(f"Fetched as lists by rank: {', '.join(found)}."))
    return {name: values if len(values) > 1 else values[0] for name, values in found.items()}


def _definitions(code: str, names: dict[str, Any]) -> dict[str, Any]:
    """The notebook's functions, classes and modules that the cell uses and doesn't bind itself."""
    tree = ast.parse(code)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    for node in tree.body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            used.discard(node.name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            used -= {alias.asname or alias.name.partition(".")[0] for alias in node.names}
    kinds = types.FunctionType | types.BuiltinFunctionType | types.ModuleType | type
    return {name: names[name] for name in used - {"open", "get_ipython"} if isinstance(names.get(name), kinds)}


EC2 = Magic("ec2", _ABOUT_EC2, "%ec2", (), (*_LAUNCH, _FETCH), tuple(_COMMANDS))
REMOTE = Magic("remote", _ABOUT_REMOTE, "%%remote cluster", ("CLUSTER",), _REMOTE)


def register(shell: Any) -> None:
    EC2.register_for_cells(shell, partial(_ec2, shell))
    REMOTE.register_for_cells(shell, partial(_remote, shell))
