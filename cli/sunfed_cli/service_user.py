"""Under sudo, root would pass checks that a service fails, and leave it files that it cannot read."""

import os
from pathlib import Path

SERVICE_USERS = ("sunfed", "sunfed-fleet")


def become_owner(folder: Path) -> None:
    """If root is about to work in the folder of an installed service, turn into that service's user for good."""
    if os.name != "posix" or os.geteuid() != 0:
        return
    import pwd

    # A folder that is yet to be made must not become root's.
    folder = next(place for place in (folder, *folder.absolute().parents) if place.exists())
    for user in pwd.getpwall():
        if user.pw_name in SERVICE_USERS and user.pw_uid == folder.stat().st_uid:
            os.initgroups(user.pw_name, user.pw_gid)
            os.setgid(user.pw_gid)
            os.setuid(user.pw_uid)
            os.environ["HOME"] = user.pw_dir
