"""Which files below a source path are data."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cache

from icefeed.config.schemes import cloud_of, is_sftp, store_of
from icefeed.discovery.paths.places import Places
from icefeed.errors import ConfigError
from icefeed.formats.file_rules import NOT_DATA_ENDINGS, excluder, is_hidden, matcher, table_at
from icefeed.formats.litter import describe_litter, describe_litter_folder
from icefeed.logs import log
from icefeed.storage.files import SourceFile, canonical, local_path, resolve_links
from icefeed.storage.links import Links
from icefeed.storage.local import LocalStore
from icefeed.storage.store import Store

# Why a file is not loaded: the values of `skip_reason`.
OUTSIDE = "outside"  # It is not below the path, or does not match its glob.
NOT_DATA = "not_data"  # It is hidden, or it is in a table or an archive of the config.
LITTER = "litter"  # Another program has left it there, such as a lock file.
EXCLUDED = "excluded"  # `source.file.exclude` names it.

# The start of a glob, up to its first wildcard.
_LITERAL_PART = re.compile(r"(?:[^*?\[{\\]|\\.)*")


class Folder:
    """The data files below a path, which may end in a glob, less those that `exclude` names."""

    def __init__(self, path: str, exclude: Sequence[str], places: Places | None = None) -> None:
        """Takes no file from a folder that is written to in `places`, even inside the path."""
        self.path = path
        """The path as the config spells it."""
        self.source = canonical(path).rstrip("/") if cloud_of(path) else canonical(path)
        """The path as a URL, with its glob. The ledger knows the source by this."""
        self.takes_hidden_names = self.source.rpartition("/")[2].startswith("_")
        """Whether the path's last step starts with `_`, and so asks for such files."""
        root, pattern = _split_glob(path)
        self.root = root
        """The URL that is listed: the path up to its glob."""
        literal = _LITERAL_PART.match(pattern)
        self.prefix = f"{self.root.rstrip('/')}/{_unescaped(literal[0]) if literal else ''}"
        """What the URLs of all its files start with, unless it is a single file."""
        # A glob that matches a folder takes everything in it, as in Spark.
        self._matches = matcher([pattern, f"{pattern}/**"]) if pattern else None
        self._excludes = excluder(exclude, self._relative_pattern)
        self._places = places or Places()
        self._real_root = resolve_links(self.root)
        self._store: Store = LocalStore()
        """The store that is asked about links. `follow_links_in` sets the source's own."""
        self._has_warned_of_link = False
        self._logged_litter: set[str] = set()
        self.excluded = 0
        """How many files `exclude` has left out of the last listing."""
        self.scope_of: Callable[[str], str] = lambda _url: ""
        """Gives a URL's scope, such as its delivery. A file that links give several URLs is listed
        once for each scope that they are in."""

    def files(
        self,
        store: Store,
        with_hidden_names: bool = False,
        also: Callable[[str], bool] | None = None,
        after: str | None = None,
    ) -> Iterator[SourceFile]:
        """Lists the data files, and those that `also` picks. Links add no second URL of a file.

        With `after`, the listing starts after that URL. Raises at the end if some of the files
        belong to a table.
        """
        self.excluded = 0
        self.follow_links_in(store)
        links = cache(self.links)
        tables: dict[str, str] = {}
        data_folders: set[str] = set()

        def enters(folder: str) -> bool:
            tables.update(table_at(f"{folder}/"))
            self._log_litter(folder, describe_litter_folder(self._relative(folder)))
            return self.enters(folder)

        for file in store.list(self.root, enters, after):
            tables.update(table_at(file.url))
            if file.target and self._is_link_to_skip(file, links(), also):
                continue
            skip_reason = self.skip_reason(file.url, file.size)
            if skip_reason is None:
                data_folders.add(file.url.rpartition("/")[0])
                if with_hidden_names or self.takes_hidden_names or not has_hidden_name(file.url):
                    yield file
            elif also and also(file.url):
                yield file
            elif skip_reason == LITTER:
                self._log_litter(file.url, describe_litter(self._relative(file.url), file.size))
            if skip_reason == EXCLUDED:
                self.excluded += 1
        for table, kind in tables.items():
            if any(is_in(folder, table) for folder in data_folders):
                raise table_as_source_error(table, kind)

    def follow_links_in(self, store: Store) -> None:
        """Has this store answer all questions about links, and asks it where the root leads now."""
        self._store = store
        self._real_root = store.resolve(self.root)
        if is_sftp(self.root):
            self._places.resolve_on_server(store_of(self.root), store)

    def resolve(self, url: str) -> str:
        """Returns the URL with its links resolved."""
        return self._store.resolve(url)

    def links(self) -> Links:
        """Looks for the links in a folder that is local or on an SFTP server."""
        return Links(self._store, self.root, self.enters)

    def urls_of(self, real_url: str, links: Links) -> list[str]:
        """Returns the URLs under which a listing gives the file with this real URL."""
        if self.is_written(real_url):
            return []
        first_by_scope: dict[str, str] = {}
        for url in filter(self._is_data, links.urls_of(real_url)):
            first_by_scope.setdefault(self.scope_of(url), url)
        return list(first_by_scope.values())

    def is_written(self, real_url: str) -> bool:
        """Whether a file is in a table or an archive, other than one around this folder."""
        common_folder = self._real_root
        while not is_in(real_url, common_folder):
            common_folder = common_folder.rpartition("/")[0]
        return self._places.is_written(real_url, below=common_folder)

    def skip_reason(self, url: str, size: int | None = None) -> str | None:
        """Returns why the file is not to be loaded, or None if it is data."""
        below = self._relative(url)
        name = below or url.rpartition("/")[2]
        if not is_in(url, self.root) or (self._matches and not self._matches(name)):
            return OUTSIDE
        # A file whose own name starts with `_` may well be data, so only its folder is judged.
        judged_url = url.rpartition("/")[0] if has_hidden_name(url) and below else url
        if not self._may_hold_data(judged_url):
            return NOT_DATA
        if self._excludes(name):
            return EXCLUDED
        return LITTER if describe_litter(below, size) else None

    def enters(self, folder: str) -> bool:
        """Whether a listing goes into this folder.

        Not entering is how a folder that the job may not read is left out.
        """
        below = self._relative(folder)
        return self._may_hold_data(folder) and not (
            self._excludes(below) or describe_litter_folder(below)
        )

    def would_list(self, folder: str) -> bool:
        """Whether the config alone would have that folder's files listed, under any spelling."""
        real_folder = self.resolve(folder)
        real_root = self.resolve(self.root)
        spellings = [folder] if is_in(folder, self.root) else []
        if is_in(real_folder, real_root):
            spellings.append(self.root + real_folder[len(real_root) :])
        return not all(map(self._config_keeps_out, spellings))

    def reaches(self, url: str) -> bool:
        """Whether a listing comes to this file's folder, whatever the file's name."""
        return is_in(url, self.root) and self.enters(url.rpartition("/")[0])

    def _config_keeps_out(self, folder: str) -> bool:
        """Whether the glob, a hidden name or `exclude` keeps the folder out of a listing."""
        below = self._relative(folder)
        fits_glob = f"{folder}/".startswith(self.prefix) or self.prefix.startswith(f"{folder}/")
        return not fits_glob or any(map(is_hidden, below.split("/"))) or self._excludes(below)

    def _log_litter(self, url: str, kind: str | None) -> None:
        """Logs the first litter of each kind. Names that are hidden anyway need no word."""
        if kind and kind not in self._logged_litter and self._may_hold_data(url):
            self._logged_litter.add(kind)
            log.info("%s is passed over, with others like it: it is %s.", url, kind)

    def _is_data(self, url: str) -> bool:
        is_skipped = has_hidden_name(url) and not self.takes_hidden_names
        return not is_skipped and self.skip_reason(url) is None

    def _is_link_to_skip(
        self, file: SourceFile, links: Links, also: Callable[[str], bool] | None
    ) -> bool:
        """Whether a link leads to what the job writes, or to what is listed under a better URL."""
        assert file.target
        if self.is_written(file.target):
            if not self._has_warned_of_link and self._is_data(file.url):
                self._has_warned_of_link = True
                log.warning(
                    "%s does not load, as a link leads from it into a table or an archive of this "
                    "config. Name the link in source.file.exclude.",
                    file.url,
                )
            return True
        for url in links.urls_of(file.target):
            if url == file.url:
                return False
            is_taken = also(url) if also and also(file.url) else self._is_data(url)
            if is_taken and self.scope_of(url) == self.scope_of(file.url):
                return True
        return False

    def _relative(self, url: str) -> str:
        return url[len(self.root) :].lstrip("/")

    def _relative_pattern(self, pattern: str) -> str:
        """Makes a path of `exclude` relative to the root. It starts there, or is a whole URL."""
        if "://" in pattern or pattern.startswith(("/", "file:")):
            return canonical(pattern).removeprefix(self.root).strip("/")
        return pattern.rstrip("/")

    def _may_hold_data(self, url: str) -> bool:
        """Whether the URL is neither hidden nor in a table or an archive of the config."""
        if self._places.is_written(url, below=self.root):
            return False
        is_behind_link = self._real_root != self.root
        if is_behind_link and self.is_written(f"{self._real_root}/{self._relative(url)}"):
            return False
        return not any(map(is_hidden, self._relative(url).split("/")))


def is_in(url: str, folder: str) -> bool:
    """Whether the URL is below the folder, or equal to it."""
    return url.startswith(folder) and (folder.endswith("/") or url[len(folder) :][:1] in ("", "/"))


def has_hidden_name(url: str) -> bool:
    """Whether Spark would pass over a file that may well be data."""
    name = url.rpartition("/")[2]
    starts_hidden = name.startswith("_") and "=" not in name
    return starts_hidden and not (name.endswith(NOT_DATA_ENDINGS) or describe_litter(name))


def table_as_source_error(folder: str, kind: str) -> ConfigError:
    return ConfigError(
        f"{folder} is a table of {kind}, whose files also hold deleted and rewritten rows. Read "
        "it with Spark, or name it in source.file.exclude."
    )


def _split_glob(path: str) -> tuple[str, str]:
    """Returns the URL to list, and the pattern below it. A local folder that exists is no glob."""
    url = canonical(path)
    cloud = cloud_of(url)
    # A glob may begin at `start`: after the scheme, the server, or what exists of a local path.
    if cloud:
        start = url.find("://") + 3
    elif is_sftp(url):
        start = url.index("/", len("sftp://")) + 1
    else:
        existing = local_path(url)
        while not os.path.lexists(existing):
            existing = os.path.dirname(existing)
        start = len("file://" + existing)
    literal = _LITERAL_PART.match(url, start)
    cut = len(url)
    if literal and literal.end() < len(url):
        cut = url.rfind("/", 0, literal.end())
    if cloud and cut < start:  # The bucket's name is a glob.
        return url[:start], url[start:].strip("/")
    root = url[:start] + _unescaped(url[start:cut])
    if cloud and cut < len(url):
        root += "/"
    return root, url[cut:].strip("/")


def _unescaped(literal: str) -> str:
    return re.sub(r"\\([*?\[\]{}\\])", r"\1", literal)
