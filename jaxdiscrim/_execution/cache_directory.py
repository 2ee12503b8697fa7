"""A private directory of checksummed entries, bounded in size and safe to share among processes."""

import contextlib
import hashlib
import os
import re
import tempfile
from pathlib import Path

DIRECTORY_VARIABLE = "JAXDISCRIM_CACHE_DIR"
_DISABLING_VALUES = ("", "0", "off")
_MAX_TOTAL_BYTES = 2**29
_CHECKSUM_BYTES = 32
# Entries, and the temporary files of interrupted writes. Nothing else is ever deleted.
_OWN_FILE_NAME = re.compile(r"[0-9a-f]{64}(\.\w+\.tmp)?")


def get_cache_directory() -> Path | None:
    """The directory of the entries, or None if the cache is turned off."""
    root = os.environ.get(DIRECTORY_VARIABLE)
    if root is None:
        import platformdirs  # Deferred to keep `import jaxdiscrim` fast.

        root = platformdirs.user_cache_dir("jaxdiscrim", appauthor=False)
    if root.lower() in _DISABLING_VALUES:
        return None
    return Path(os.path.expanduser(root), "executables")


def prepare_directory(directory: Path) -> None:
    """Create `directory` if need be. Raises `OSError` unless it is private and writable."""
    directory.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_private(directory.stat(), directory)
    if not os.access(directory, os.W_OK):
        raise PermissionError(f"{directory} is read-only; set {DIRECTORY_VARIABLE}.")


def read_entry(directory: Path, key: str) -> bytes:
    """Read the content that this user stored under `key`.

    Raises:
        OSError: If the entry is missing or damaged, or another user could have written it.
    """
    path = directory / key
    _require_private(directory.stat(), directory)
    with open(path, "rb") as file:
        # Loading an entry runs code, so check the open file: its path may have been redirected.
        _require_private(os.fstat(file.fileno()), path)
        checksum, content = file.read(_CHECKSUM_BYTES), file.read()
    if checksum != _compute_checksum(key, content):
        raise OSError(f"{path} does not match its checksum.")
    with contextlib.suppress(OSError):  # A read-only cache still serves.
        os.utime(path)
    return content


def write_entry(directory: Path, key: str, content: bytes) -> None:
    """Store `content` atomically, then evict the least recently used entries beyond the limit."""
    descriptor, temporary_path = tempfile.mkstemp(".tmp", f"{key}.", directory)
    try:
        with open(descriptor, "wb") as file:
            file.writelines([_compute_checksum(key, content), content])
        os.replace(temporary_path, directory / key)
    finally:
        Path(temporary_path).unlink(missing_ok=True)
    _evict_entries(directory)


def _evict_entries(directory: Path) -> None:
    files = []
    for name in filter(_OWN_FILE_NAME.fullmatch, os.listdir(directory)):
        with contextlib.suppress(FileNotFoundError):  # Another process evicted or renamed it.
            status = (directory / name).stat()
            files.append((status.st_mtime_ns, status.st_size, name))
    total_bytes = 0
    for _, size, name in sorted(files, reverse=True):
        total_bytes += size
        if total_bytes > _MAX_TOTAL_BYTES:
            (directory / name).unlink(missing_ok=True)


def _compute_checksum(key: str, content: bytes) -> bytes:
    return hashlib.sha256(key.encode() + content).digest()


def _require_private(status: os.stat_result, path: Path) -> None:
    # Windows has no owner or mode here. There, mode 0o700 gave the directory a private ACL.
    if hasattr(os, "geteuid") and (status.st_uid != os.geteuid() or status.st_mode & 0o077):
        raise PermissionError(
            f"{path} must be private to user {os.geteuid()}, but has owner {status.st_uid} and "
            f"mode {status.st_mode & 0o777:o}; delete it, or set {DIRECTORY_VARIABLE}."
        )
