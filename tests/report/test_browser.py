"""The report in Chromium and Firefox, at desktop and phone widths, opened as a local file."""

import csv
import json
import os
import shlex

import numpy as np
import pandas as pd
import pytest
from ground_plane import Camera, make_path, make_stationary_path, record_paths
from linked_sites import DAY, HOUR, MONDAY, build_site, get_text, parse_page
from PIL import Image
from programs import require_program
from selenium import webdriver
from selenium.webdriver.support.ui import Select, WebDriverWait

from tfusion_plugin import Registry, Sightings, cli, identify
from tfusion_plugin.report.journeys import JourneyLimits
from tfusion_plugin.report.page import write_report

WIDTHS = {"desktop": 1200, "phone": 375}
TIMEOUT_SECONDS = 60
CAMERAS = [
    "<img src=x>",
    "=1+1</script>",
    "Building A, ground floor, east ceiling camera no. 1",
    "Building A, ground floor, west ceiling camera no. 1",
]
EARLIER_NAME, NEW_NAME = '=HYPERLINK("x"), </script>', "@Zoë <img src=x>"
CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
FIREFOX_PREFERENCES = {
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
    "dom.ipc.processPrelaunch.enabled": False,
    "fission.autostart": False,
}


def start_chromium(download_directory):
    options = webdriver.ChromeOptions()
    options.binary_location = require_program("chromium", "chromium-browser")
    is_root = hasattr(os, "geteuid") and os.geteuid() == 0
    for flag in CHROMIUM_FLAGS.split() + ["--no-sandbox"] * is_root:
        options.add_argument(flag)
    preferences = {
        "download.default_directory": str(download_directory),
        "profile.default_content_setting_values.automatic_downloads": 1,
    }
    options.add_experimental_option("prefs", preferences)
    return webdriver.Chrome(options, webdriver.ChromeService(require_program("chromedriver")))


def start_firefox(download_directory):
    options = webdriver.FirefoxOptions()
    options.binary_location = require_program("firefox-esr", "firefox")
    options.add_argument("--headless")
    for key, value in FIREFOX_PREFERENCES.items():
        options.set_preference(key, value)
    options.set_preference("browser.download.dir", str(download_directory))
    return webdriver.Firefox(options, webdriver.FirefoxService(require_program("geckodriver")))


class Browser:
    """Shows a page in a frame, because a browser's window cannot be as narrow as a phone."""

    def __init__(self, driver, download_directory):
        self.driver, self.download_directory = driver, download_directory

    def open_page(self, path, width, allow_scripts=True):
        sandbox = "" if allow_scripts else 'sandbox="allow-same-origin"'
        frame = (
            f'<iframe src="{path.name}" {sandbox} style="width:{width}px;height:700px;border:0">'
        )
        (wrapper_path := path.with_name("frame.html")).write_text(f"{frame}</iframe>")
        self.driver.get(wrapper_path.as_uri())
        self.driver.switch_to.frame(0)

    def find_element(self, selector):
        return self.driver.find_element("css selector", selector)

    def click_button(self, selector, label, index=0):
        path = f".//button[.='{label}']"
        button = self.find_element(selector).find_elements("xpath", path)[index]
        self.driver.execute_script("arguments[0].scrollIntoView({block: 'center'})", button)
        button.click()

    def select_option(self, selector, label):
        Select(self.find_element(selector)).select_by_visible_text(label)

    def get_visible_texts(self, selector):
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter((element) => element.checkVisibility()).map((element) => element.textContent)"""
        return self.driver.execute_script(script, selector)

    def get_visible_identities(self):
        return {int(text.split()[-1]) for text in self.get_visible_texts(".journey header b")}

    def wait_for_download(self, name):
        path = self.download_directory / name
        wait = WebDriverWait(self.driver, TIMEOUT_SECONDS, poll_frequency=0.05)
        wait.until(lambda _: path.exists() and path.read_bytes().endswith(b"\n"))
        return path

    def save_corrections(self):
        """Save the corrections, and return the file's path and the printed command's arguments."""
        self.click_button("#corrections", "Save as CSV")
        program, *arguments = shlex.split(self.find_element("#correction-command").text)
        assert program == "tfusion"
        return self.wait_for_download(arguments[-1]), arguments


@pytest.fixture(scope="module", params=[start_chromium, start_firefox], ids=["chromium", "firefox"])
def browser(request, tmp_path_factory):
    download_directory = tmp_path_factory.mktemp("downloads")
    with request.param(download_directory) as driver:
        driver.set_window_size(1280, 900)
        yield Browser(driver, download_directory)


@pytest.fixture(params=WIDTHS.values(), ids=WIDTHS)
def width(request):
    return request.param


@pytest.fixture(scope="module")
def crowd_path(tmp_path_factory):
    """A report on 200 people, of whom every tenth is doubtful, with a static sample of 20.

    Person n enters camera n % 4 at 09:00 plus n minutes, and stays for 150 s. Person 0 comes back.
    """
    lines = [(n, CAMERAS[n % 4], 9 * HOUR + 60 * n, 9 * HOUR + 60 * n + 150) for n in range(200)]
    lines += [(0, camera, DAY + 60 * n, DAY + 60 * n + 9) for n, camera in enumerate(CAMERAS)]
    site = build_site(lines, confidence=np.where(np.arange(200) % 10, 0.9, 0.2))
    path, names = tmp_path_factory.mktemp("crowd") / "crowd.html", pd.Series({56: NEW_NAME})
    write_report(*site, CAMERAS[0], path, names=names, limits=JourneyLimits(20))
    return path


def test_page_filters_by_camera_and_hour_everyone_in_view(browser, crowd_path, width):
    browser.open_page(crowd_path, width)
    browser.select_option("#camera", "west")
    browser.select_option("#period", "Mon 10:00 to Mon 11:00")
    assert browser.get_visible_identities() == {*range(59, 120, 4)}  # 59 entered at 09:59


def test_page_filters_by_minute_everyone_in_view(browser, crowd_path):
    browser.open_page(crowd_path, WIDTHS["desktop"])
    # Typing into a date field depends on the browser's locale.
    script = "arguments[0].value = arguments[1]; arguments[0].dispatchEvent(new Event('input'))"
    browser.driver.execute_script(script, browser.find_element("#minute"), "2026-03-16T09:30")
    assert browser.get_visible_identities() == {28, 29, 30}


def test_page_reaches_people_outside_the_static_sample(browser, crowd_path, width):
    browser.open_page(crowd_path, width)
    browser.click_button("#journeys", "Show more")
    assert len(browser.get_visible_identities()) == 120
    browser.find_element("#only-doubtful").click()
    assert browser.get_visible_identities() == {*range(0, 200, 10)}


@pytest.mark.parametrize(("query", "expected"), [("199", 199), ("zoe <", 56)])
def test_page_finds_a_person_by_number_or_name(browser, crowd_path, query, expected):
    browser.open_page(crowd_path, WIDTHS["phone"])
    browser.find_element("#find").send_keys(query)
    assert browser.get_visible_identities() == {expected}
    assert browser.find_element("#search-command").text.endswith(f"--identity {expected}")


def test_page_filters_without_scripts(browser, crowd_path):
    browser.open_page(crowd_path, WIDTHS["phone"], allow_scripts=False)
    sample = browser.get_visible_identities()
    assert len(sample) == 20 and not browser.get_visible_texts("button")
    browser.select_option("#camera", CAMERAS[0])
    browser.select_option("#period", "Mon 09:00 to Mon 10:00")
    assert browser.get_visible_identities() == sample & {*range(0, 60, 4)} >= {0, 56}


def test_page_fits_its_width_and_builds_no_element_from_a_name(browser, crowd_path, width):
    browser.open_page(crowd_path, width)
    script = """return [document.documentElement.scrollWidth, document.images.length,
        document.querySelector(".traffic th").offsetWidth,
        performance.getEntriesByType("resource")]"""
    page_width, image_count, name_column_width, requests = browser.driver.execute_script(script)
    assert page_width <= width and name_column_width < width / 3
    assert (image_count, requests) == (0, [])
    labels = {*browser.get_visible_texts("h1, .traffic .camera")}
    assert labels == {*CAMERAS[:2], "east", "west"}


def test_page_downloads_a_table(browser, crowd_path):
    browser.open_page(crowd_path, WIDTHS["desktop"])
    browser.find_element("[download='days.csv']").click()
    assert pd.read_csv(browser.wait_for_download("days.csv"))["returning"].tolist() == [0, 1]


@pytest.fixture(scope="module")
def walkers(tmp_path_factory):
    """Eight people who pass three cameras, one track of two rows each. The last two look alike."""
    rng, track = np.random.default_rng(0), np.arange(24).repeat(2)
    person, camera = np.divmod(track, 3)
    appearance = rng.normal(size=(8, 32))
    appearance[7] = appearance[6] + 0.5 * rng.normal(size=32)
    features = appearance[person] + 0.5 * rng.normal(size=(24, 32))[track]
    features += 0.1 * rng.normal(size=features.shape)
    time = MONDAY + (600 * person + 40 * camera + 5 * (np.arange(48) % 2)).astype("m8[s]")
    Image.new("RGB", (8, 16), "red").save(path := tmp_path_factory.mktemp("images") / "crop.png")
    paths, cameras = [str(path)] * 48, np.array(CAMERAS)[camera]
    return Sightings(features, cameras, time, track=track, path=paths)


def read_identities(page_path):
    """Return the identity that a report gives each track, in the order of the tracks' rows."""
    journeys = json.loads(parse_page(page_path).find(id="journey-data").string)["journeys"]
    identities = {row: identity for identity, *_, tracks in journeys for row, *_ in tracks}
    return pd.Series(identities).sort_index()


@pytest.fixture(scope="module")
def original_files(walkers, tmp_path_factory):
    """The contents, by path, of a feature file with one name, a registry, and their reports."""
    directory = tmp_path_factory.mktemp("walkers")
    walkers.save(directory / "my site.npz")
    pd.DataFrame({"row": [0], "name": [EARLIER_NAME]}).to_csv(directory / "known.csv", index=False)
    cli.main(["report", str(directory / "my site.npz"), "--known", str(directory / "known.csv")])
    with Registry(directory / "site.db") as registry:
        registry.add(walkers)
    cli.main(["report", str(directory / "site.db")])
    return {path: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def site_directory(original_files):
    """The directory of `original_files`, in which an earlier test's corrections are undone."""
    for path, content in original_files.items():
        path.write_bytes(content)
    return path.parent


def test_page_saves_corrections_that_its_command_applies(
    browser, site_directory, width, monkeypatch
):
    before = read_identities(page_path := site_directory / "my site.html").to_numpy()
    browser.open_page(page_path, width)

    figures = browser.find_element(".question").find_elements("tag name", "figure")
    question_tracks = [int(figure.get_attribute("data-subject-row")) // 2 for figure in figures]
    is_linked = len({figure.get_attribute("data-identity") for figure in figures}) == 1
    browser.click_button(".question", "Not a person")  # withdrawn by the next answer
    browser.click_button(".question", "Different people" if is_linked else "Same person")
    edited = min({*before} - {0, *before[question_tracks]})
    moved_track = np.flatnonzero(before == edited)[-1]
    browser.click_button(f".journey[data-identity='{edited}']", "Edit")
    browser.click_button(".expanded", "Move out", -1)
    browser.find_element(".expanded input").send_keys(NEW_NAME)
    assert browser.find_element("#correction-count").text == "3 corrections"
    csv_path, arguments = browser.save_corrections()

    with csv_path.open(encoding="utf-8", newline="") as file:
        names = [line["name"] for line in csv.DictReader(file)]
    assert names == [f"'{EARLIER_NAME}", "", "", f"'{NEW_NAME}"]
    monkeypatch.chdir(csv_path.parent)
    cli.main(arguments)
    csv_path.unlink()
    after = read_identities(page_path).to_numpy()
    assert np.equal(*after[question_tracks]) != is_linked
    is_unchanged = ~np.isin(before, before[question_tracks]) & (np.arange(24) != moved_track)
    assert after[moved_track] != edited
    assert (after == before)[is_unchanged].all() and is_unchanged.sum() >= 12
    headings = [get_text(heading) for heading in parse_page(page_path).select(".journey header b")]
    assert {f"{EARLIER_NAME}, person {after[0]}", f"{NEW_NAME}, person {edited}"} <= {*headings}


def test_page_keeps_a_moved_track_when_its_question_is_answered(browser, site_directory):
    browser.open_page(site_directory / "my site.html", WIDTHS["desktop"])
    identity = browser.find_element(".question figure").get_attribute("data-identity")
    browser.click_button(f".journey[data-identity='{identity}']", "Edit")
    track_count = len(browser.find_element(".expanded").find_elements("tag name", "figure"))
    for index in range(track_count):
        browser.click_button(".expanded", "Move out", index)
    browser.click_button(".question", "Different people")
    assert browser.find_element("#correction-count").text == f"{track_count + 1} corrections"


def test_page_renames_a_person(browser, site_directory, monkeypatch):
    identity = read_identities(page_path := site_directory / "my site.html").iloc[0]
    browser.open_page(page_path, WIDTHS["desktop"])
    browser.click_button(f".journey[data-identity='{identity}']", "Edit")
    browser.find_element(".expanded input").send_keys("Ann")
    csv_path, arguments = browser.save_corrections()

    monkeypatch.chdir(csv_path.parent)
    cli.main(arguments)
    csv_path.unlink()
    headings = [get_text(heading) for heading in parse_page(page_path).select(".journey header b")]
    assert [text for text in headings if ", person" in text] == [f"Ann, person {identity}"]


def test_page_corrects_a_registry(browser, site_directory, monkeypatch):
    before = read_identities(page_path := site_directory / "site.html")
    track_counts = before.value_counts()
    target, merged, rejected, split = sorted(track_counts.index[track_counts > 1])[:4]
    browser.open_page(page_path, WIDTHS["desktop"])
    cards = {n: f".journey[data-identity='{n}']" for n in (merged, rejected, split)}
    for card in cards.values():
        browser.click_button(card, "Edit")
    browser.find_element(f"{cards[merged]} label + label input").send_keys(str(target))
    browser.click_button(cards[rejected], "Not a person")
    browser.click_button(cards[split], "Move out", -1)
    csv_path, arguments = browser.save_corrections()

    monkeypatch.chdir(csv_path.parent)
    cli.main(arguments)
    csv_path.unlink()
    after = read_identities(page_path)
    assert after[before.index[before.isin([target, merged])]].nunique() == 1
    assert {*before.index} - {*after.index} == {*before.index[before == rejected]}
    assert (after == split).sum() == track_counts[split] - 1


@pytest.fixture(scope="module")
def room(tmp_path_factory):
    """The sightings of four people and a poster, and the path of their report."""
    paths = [make_path(person, 22 * person, [(-6, -2), (6, 0)]) for person in range(4)]
    paths.append(make_stationary_path(-1, 0, 90, (3, 3)))
    sightings = record_paths(paths, [Camera()], np.random.default_rng(0))
    path = tmp_path_factory.mktemp("room") / "room.html"
    write_report(sightings, identify(sightings), "room", path)
    return sightings, path


def test_page_saves_that_a_static_object_is_a_person(browser, room):
    sightings, page_path = room
    browser.open_page(page_path, WIDTHS["phone"])
    browser.click_button(".question:has([data-identity='-1'])", "A person")
    csv_path, _ = browser.save_corrections()
    (line,) = pd.read_csv(csv_path).itertuples()
    csv_path.unlink()
    assert line.answer == "person" and sightings.person[line.row] == -1
