"""What the tests do on a page, and how they find its parts."""

from tests.servers import wait_until


def press(within, name):
    within.get_by_role("button", name=name, exact=True).click()


def drop(page, *paths):
    """As from a file manager."""
    page.locator(".drop").scroll_into_view_if_needed()
    box, session = page.locator(".drop").bounding_box(), page.context.new_cdp_session(page)
    data = {"items": [], "files": [*map(str, paths)], "dragOperationsMask": 1}
    for kind in ("dragEnter", "dragOver", "drop"):
        session.send(
            "Input.dispatchDragEvent", {"type": kind, "x": box["x"] + 9, "y": box["y"] + 9, "data": data}
        )


def card(page, title):
    return page.locator("section").filter(has=page.get_by_role("heading", name=title, exact=True))


def fact(within, name):
    return within.locator(f'dt:text-is("{name}") + dd')


def steps(page):
    return page.get_by_role("list", name="States").locator(".badge")


def begin(page, action, version):
    page.get_by_role("combobox").select_option(version)
    press(page, action)


def settled(server):
    def at_rest():
        status = server.client.backend("b")
        return status["state"] == "Running" and status["rollout"]["status"] != "in_progress" and status

    return wait_until(at_rest)


def confirm(page, verb, reason=None):
    """Send the open dialog. Gives the dialog, which closes unless that is refused."""
    dialog = page.get_by_role("dialog")
    if reason:
        dialog.get_by_label("Reason").fill(reason)
    press(dialog, verb)
    return dialog


def unlock(page, token):
    page.get_by_label("Token").fill(token)
    press(page, "Unlock")
