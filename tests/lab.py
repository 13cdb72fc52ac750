"""A real JupyterLab in a real browser."""

import json
import os
import re
import secrets
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from textwrap import dedent

import nbformat
from playwright.sync_api import expect, sync_playwright
from support import NO_GPU, until

expect.set_options(timeout=60_000)
QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
SETTINGS = {
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
    "notebook-extension/tracker": {"windowingMode": "none"},
    "cell-toolbar-extension/plugin": {"showToolbar": False},
}


def chromium():
    return os.environ.get("NBDIST_CHROMIUM") or next(
        filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
    )


def firefox():
    return shutil.which("firefox-esr") or shutil.which("firefox")


def launch(playwright, name):
    if name == "chromium":
        return playwright.chromium.launch(executable_path=chromium(), args=QUIET)
    # A stock Firefox is driven through WebDriver BiDi. What it would ask of other hosts goes to a closed local port.
    offline = {"network.proxy.type": 1, "network.proxy.failover_direct": False}
    for scheme in ("http", "ssl"):
        offline |= {f"network.proxy.{scheme}": "127.0.0.1", f"network.proxy.{scheme}_port": 9}
    return playwright.firefox.launch(channel="moz-firefox", executable_path=firefox(), firefox_user_prefs=offline)


class Lab:
    def __init__(self, folder, address, token, browser):
        self.folder, self._address, self._token = folder, address, token
        self.page = browser.new_page(viewport={"width": 1000, "height": 1500}, device_scale_factor=1.5)

    def create(self, name, *sources):
        cells = [nbformat.v4.new_code_cell(dedent(source).strip()) for source in sources]
        kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), self.folder / name)
        self.open(name)

    def add(self, source):
        """A cell at the end. Return its index."""
        script = "source => { const { sharedModel } = jupyterapp.shell.currentWidget.model; sharedModel.addCell({cell_type: 'code', source}); return sharedModel.cells.length - 1 }"
        return self.page.evaluate(script, dedent(source).strip())

    def open(self, name):
        self.page.goto(f"{self._address}doc/tree/{name}?token={self._token}&reset")
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        if not self.page.evaluate("jupyterapp.shell.leftCollapsed"):
            self.command("application:toggle-left-area")

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => { jupyterapp.commands.execute(name, args) }", [name, arguments])

    def cell(self, index):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def output(self, index):
        return self.cell(index).locator(".jp-Cell-outputArea")

    def start(self, index):
        self.page.evaluate("i => { jupyterapp.shell.currentWidget.content.activeCellIndex = i }", index)
        self.command("notebook:run-cell")

    def finish(self, index):
        expect(self.cell(index).locator(".jp-InputPrompt")).to_have_text(re.compile(r"\[\d+\]"))

    def run(self, index):
        self.start(index)
        self.finish(index)

    def save(self):
        self.page.evaluate("jupyterapp.shell.currentWidget.context.save()")

    def save_and_restart(self):
        self.save()
        self.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")

    def set_theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {name}")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)


@contextmanager
def running(folder, browser_name="chromium"):
    home = folder / ".home"
    for name, settings in SETTINGS.items():
        (path := home / f"settings/@jupyterlab/{name}.jupyterlab-settings").parent.mkdir(parents=True)
        path.write_text(json.dumps(settings))
    places = {f"JUPYTER_{kind}_DIR": str(home / kind.lower()) for kind in ("CONFIG", "DATA", "RUNTIME")}
    places |= {"JUPYTERLAB_SETTINGS_DIR": str(home / "settings"), "IPYTHONDIR": str(home / "ipython")}
    token = secrets.token_hex()
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"]
    command += ["--expose-app-in-browser", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly"]
    command += ["--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate", "--log-level=ERROR"]
    server = subprocess.Popen(command, cwd=folder, env=os.environ | NO_GPU | places | {"JUPYTER_TOKEN": token})
    try:
        address = json.loads(until(lambda: "".join(map(Path.read_text, home.glob("runtime/jpserver-*.json"))), 60))[
            "url"
        ]
        with sync_playwright() as playwright:
            browser = launch(playwright, browser_name)
            yield Lab(folder, address, token, browser)
            browser.close()
    finally:
        server.terminate()
        server.wait()
