"""One repository behind the routes of the Hugging Face hub, for `helpers.serving`."""

import dataclasses
import hashlib
import json

OLD, NEW = "a" * 40, "b" * 40


@dataclasses.dataclass
class FakeHub:
    """`commits` has each commit's files by name. A `refusal` answers the paths that end in `at`."""

    commits: dict[str, dict[str, bytes]]
    main: str = OLD
    refusal: tuple[int, dict[str, str]] | None = None
    at: str = ""
    requests: int = 0

    def __call__(self, request):
        self.requests += 1
        path = request.path.partition("?")[0]
        if self.refusal and path.endswith(self.at):
            return *self.refusal, b""
        *_, route, last = path.split("/")
        revision = last if path.startswith("/api/") else route
        commit = revision if revision in self.commits else self.main
        files = self.commits[commit]
        if route == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(body), "oid": _digest(body)}
                for name, body in files.items()
            ]
            return 200, {}, json.dumps(listing).encode()
        if path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            return 200, {}, json.dumps({"id": "me", "sha": commit, "siblings": siblings}).encode()
        return 200, {"ETag": f'"{_digest(files[last])}"', "X-Repo-Commit": commit}, files[last]


def _digest(body):
    return hashlib.sha1(body).hexdigest()
