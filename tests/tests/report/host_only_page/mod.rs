//! The HTML page, opened from a file and used with the mouse and the keyboard.

mod agreement;
mod input;
mod labels;
mod navigation;
mod processes;
mod traced;
mod why;

use heaptrace_tests::{Browser, Key};

use super::*;

type Scenario = fn(&mut Browser) -> Result<()>;

/// A browser is slow to start, so each plays several scenarios.
fn play(mut page: Browser, scenarios: &[Scenario]) -> Result<()> {
    scenarios.iter().try_for_each(|scenario| scenario(&mut page))?;
    assert_eq!(page.complaints()?, [""; 0]);
    Ok(())
}

/// Firefox is slower still, and gets those that depend most on the browser.
#[test]
fn it_works_in_firefox() -> Result<()> {
    let scenarios: [Scenario; 6] = [
        agreement::rows_sum_the_stacks_that_match,
        agreement::the_peak_is_named_and_leads_to_its_stacks,
        navigation::the_right_part_of_a_deep_graph_comes_into_view,
        navigation::the_keyboard_reaches_everything,
        input::an_empty_profile_says_so_and_lost_events_are_a_warning,
        input::long_names_stay_within_the_page,
    ];
    play(Browser::firefox()?, &scenarios)
}

/// Loads the page that `heaptrace report` makes with these options.
fn show(page: &mut Browser, saved: &Saved, options: &str) -> Result<()> {
    saved.report(&format!("{options} -o heap.html"))?;
    page.load(&saved.path("heap.html"))
}

fn open(page: &mut Browser, profile: &Value) -> Result<Saved> {
    let saved = Saved::new(profile)?;
    show(page, &saved, "").map(|()| saved)
}

fn text(page: &mut Browser, selector: &str) -> Result<String> {
    Ok(page.texts(selector)?.join("\n"))
}

/// Replaces what the search box holds.
fn search(page: &mut Browser, query: &str) -> Result<()> {
    page.click("#search", "")?;
    page.eval("document.activeElement.select()")?;
    page.type_text(query)
}

/// A frame's width, in percent of the graph.
fn width(page: &mut Browser, name: &str) -> Result<Value> {
    page.eval(&format!(
        "Math.round(100 * ([...document.querySelectorAll('.frame')].find((box) => box.textContent === '{name}')
            ?.offsetWidth ?? 0) / document.getElementById('flame').offsetWidth)"
    ))
}

/// Each row's caller and its chosen figure.
fn rows(page: &mut Browser) -> Result<Vec<String>> {
    let (names, figures) = (page.texts(".site .name")?, page.texts(".site .chosen")?);
    Ok(names.iter().zip(figures).map(|(name, figure)| format!("{name}: {figure}")).collect())
}

/// The pressed button, the root of the graph and the sum of the table all have this figure.
#[track_caller]
fn assert_total(page: &mut Browser, total: &str) -> Result<()> {
    assert_eq!(page.texts("#metrics [aria-pressed=true] b")?, [total]);
    assert_eq!(page.texts(".frame:first-child")?, [format!("all: {total}")]);
    assert_has(&text(page, "#table-count")?, &format!(" with {total}"));
    Ok(())
}

/// Whether the middle of what the script finds is on the screen, with nothing over it.
fn is_in_sight(page: &mut Browser, script: &str) -> Result<bool> {
    let seen = page.eval(&format!(
        "[{script}].every((node) => {{
            const box = node.getBoundingClientRect();
            return node.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2));
        }})"
    ))?;
    Ok(seen == true)
}

/// The parts of the page whose content is wider than they are.
fn too_wide(page: &mut Browser) -> Result<Value> {
    page.eval(
        "[document.documentElement, ...document.querySelectorAll('section, .wide')]
            .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.id || node.className || node.tagName)",
    )
}

/// The cells of each row of the tables that the selector finds.
fn cells(page: &mut Browser, selector: &str) -> Result<Vec<String>> {
    Ok(serde_json::from_value(page.eval(&format!(
        "[...document.querySelectorAll('{selector} tr')].map((row) => [...row.cells].map((cell) => cell.innerText).join('|'))"
    ))?)?)
}

/// Chromium's viewport becomes that of a phone.
fn narrow(page: &mut Browser) -> Result<()> {
    let metrics = json!({ "width": 380, "height": 700, "deviceScaleFactor": 1, "mobile": false });
    page.call("Emulation.setDeviceMetricsOverride", metrics).map(drop)
}
