import warnings
import zipfile


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    """Writes names and contents, in that order. A name may come twice."""
    with zipfile.ZipFile(path, "w", method) as archive, warnings.catch_warnings(action="ignore"):
        for name, content in members.items() if isinstance(members, dict) else members:
            archive.writestr(name, content)
    return path
