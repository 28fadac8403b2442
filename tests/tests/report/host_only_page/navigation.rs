//! Finding one's way: zoom, scrolling, the keyboard, a narrow screen and dark mode.

use heaptrace_tests::wait_until;

use super::*;

#[test]
fn it_can_be_navigated() -> Result<()> {
    let scenarios: [Scenario; 7] = [
        a_double_click_does_what_one_click_does,
        the_search_box_agrees_with_the_page_after_back,
        the_graph_zooms_and_turns_over,
        the_right_part_of_a_deep_graph_comes_into_view,
        the_keyboard_reaches_everything,
        every_frame_can_be_read_in_light_and_dark,
        an_open_stack_fits_a_phone,
    ];
    play(Browser::chromium()?, &scenarios)
}

const FOCUSED: &str = "document.activeElement";

fn frame(name: &str) -> String {
    format!("[...document.querySelectorAll('.frame')].find((box) => box.textContent.startsWith('{name}'))")
}

/// One stack of 120 frames, and forty of two.
fn deep() -> Value {
    let levels: Vec<String> = (0..120).rev().map(|level| format!("level_{level:03}:1")).collect();
    let mut sites = vec![site(400, 400, 100, &Vec::from_iter(levels.iter().map(String::as_str)))];
    sites.extend((0..40).map(|at| site(50 - at, 50, 10, &[&format!("small_{at:02}:2"), "shallow:3"])));
    profile(sites)
}

fn the_graph_zooms_and_turns_over(page: &mut Browser) -> Result<()> {
    let _saved = open(page, &server())?;
    assert_eq!([width(page, "serve")?, width(page, "retry")?, width(page, "scratch")?], [70, 20, 0]);
    page.click(".frame", "serve")?;
    assert_eq!([width(page, "serve")?, width(page, "retry")?, width(page, "start")?], [100, 29, 0]);
    assert_eq!(page.texts("#frame-figures b")?, ["serve", "Live bytes: 683.6 KiB (70.0%)"]);
    page.click("#reset", "")?;
    assert_eq!(width(page, "start")?, 30);
    page.click("#direction button", "caller")?;
    assert_eq!([width(page, "leak")?, width(page, "xmalloc")?], [70, 0]);
    page.click("#metrics button", "Allocations")?;
    assert_eq!(width(page, "scratch")?, 98);
    Ok(())
}

/// Both clicks are at one point of the screen, whatever the first brings there.
fn double_click(page: &mut Browser, script: &str) -> Result<()> {
    let at = page.eval(&format!(
        "{{
            {script}.scrollIntoView({{ block: 'center' }});
            const box = {script}.getBoundingClientRect();
            new Promise((painted) => requestAnimationFrame(() => painted([box.x + box.width / 2, box.y + box.height / 2])))
        }}"
    ))?;
    for (clicks, kind) in [1, 2].into_iter().flat_map(|it| [(it, "mousePressed"), (it, "mouseReleased")]) {
        let event = json!({ "type": kind, "x": at[0], "y": at[1], "button": "left", "clickCount": clicks });
        page.call("Input.dispatchMouseEvent", event)?;
    }
    Ok(())
}

fn a_double_click_does_what_one_click_does(page: &mut Browser) -> Result<()> {
    let _saved = open(page, &deep())?;
    double_click(page, &frame("level_060"))?;
    assert_eq!(page.texts("#frame-figures b")?[0], "level_060");

    let _saved = open(page, &spiky())?;
    page.click("#metrics button", "Allocations")?;
    double_click(page, "document.querySelector('.site')")?;
    assert_has(&text(page, ".pager span")?, "Stack 1 of 3");
    // A button that stays under the pointer counts each time.
    double_click(page, "document.querySelectorAll('.pager button')[1]")?;
    assert_has(&text(page, ".pager span")?, "Stack 3 of 3");
    Ok(())
}

fn the_search_box_agrees_with_the_page_after_back(page: &mut Browser) -> Result<()> {
    let _saved = open(page, &server())?;
    search(page, "retry")?;
    let _other = open(page, &spiky())?;
    let history = page.call("Page.getNavigationHistory", json!({}))?;
    let entry = &history["entries"][history["currentIndex"].as_u64().unwrap() as usize - 1];
    page.call("Page.navigateToHistoryEntry", json!({ "entryId": entry["id"] }))?;
    let is_back = format!("location.href === {} && document.readyState === 'complete'", entry["url"]);
    wait_until("the first page", || Ok(page.eval(&is_back).ok().filter(|done| *done == true).map(drop)))?;
    // A browser fills a form in once the page has loaded.
    page.hover("#search", "")?;
    let is_filled = page.eval("document.getElementById('search').value")? == "retry";
    assert_eq!(rows(page)?.len(), if is_filled { 1 } else { 2 });
    Ok(())
}

pub fn the_right_part_of_a_deep_graph_comes_into_view(page: &mut Browser) -> Result<()> {
    let _saved = open(page, &deep())?;
    page.click(".site", "level_119")?;
    page.eval("scrollTo(0, 0)")?;
    search(page, "level_100")?;
    assert!(is_in_sight(page, &frame("level_100"))?);

    page.click(".frame", "level_102")?;
    assert!(is_in_sight(page, &frame("level_102"))? && is_in_sight(page, &frame("level_110"))?);
    assert!(is_in_sight(page, "document.getElementById('frame-figures')")?);
    page.press(&[Key::Escape])?;
    assert!(is_in_sight(page, &frame("all"))?);

    page.click(".frame", "level_110")?;
    page.click("#reset", "")?;
    assert!(is_in_sight(page, &frame("all"))?);

    // A match outside the zoomed frame, and too narrow to read in the whole graph.
    page.click(".frame", "level_110")?;
    search(page, "small_39")?;
    assert!(is_in_sight(page, &frame("small_39"))?);
    page.press(&[Key::Escape])?;
    assert_eq!(text(page, ".site[aria-expanded=true] .name")?, "level_119 app.c:1");
    assert_eq!(page.texts(".detail li")?.len(), 120);
    Ok(())
}

pub fn the_keyboard_reaches_everything(page: &mut Browser) -> Result<()> {
    let _saved = open(page, &deep())?;
    let focused = |page: &mut Browser| page.eval(&format!("{FOCUSED}.textContent"));
    let tabs_to = |page: &mut Browser, selector: &str| {
        for tabs in 1..=10 {
            page.press(&[Key::Tab])?;
            if page.eval(&format!("{FOCUSED}.matches('{selector}')"))? == true {
                return Ok(tabs);
            }
        }
        anyhow::bail!("ten Tabs do not reach {selector}")
    };
    tabs_to(page, ".frame")?;
    page.press(&[Key::Down, Key::Right])?;
    assert_eq!(page.texts("#frame-figures b")?, ["shallow", "Live bytes: 11.9 KiB (23.4%)"]);

    page.press(&[Key::Space])?;
    assert_eq!((focused(page)?, width(page, "shallow")?), (json!("shallow"), json!(100)));
    page.press(&[Key::Down, Key::Enter])?;
    assert_eq!((focused(page)?, width(page, "small_00")?), (json!("small_00"), json!(100)));
    page.press(&[Key::Backspace, Key::Backspace])?;
    assert_eq!(focused(page)?, "all: 51.0 KiB");
    assert!(is_in_sight(page, FOCUSED)?);

    assert_eq!(tabs_to(page, ".site")?, 3);
    let scrolled = page.eval("scrollY")?;
    page.press(&[Key::Space])?;
    assert_eq!((page.texts(".detail li")?.len(), page.eval("scrollY")?), (120, scrolled));

    // Coming back from far below, the row must not end up under the bar.
    page.press(&[Key::End, Key::Up])?;
    assert_has(focused(page)?.as_str().unwrap_or_default(), "small_22");
    page.press(&[Key::Home])?;
    assert_has(focused(page)?.as_str().unwrap_or_default(), "level_119");
    assert!(is_in_sight(page, FOCUSED)?);

    assert_eq!(tabs_to(page, "#more")?, 1);
    page.press(&[Key::Enter])?;
    assert_has(focused(page)?.as_str().unwrap_or_default(), "small_24");
    Ok(())
}

fn an_open_stack_fits_a_phone(page: &mut Browser) -> Result<()> {
    narrow(page)?;
    let _saved = open(page, &spiky())?;
    page.click(".site", "spike")?;
    let beyond = "[...document.querySelectorAll('.site .chosen, .detail *, #metrics *, .frame')]
        .filter((node) => node.getBoundingClientRect().left < 0 || node.getBoundingClientRect().right > 380)
        .map((node) => node.textContent)";
    assert_eq!(page.eval(beyond)?, json!([]));
    assert_eq!(page.texts(".detail li")?.len(), 4);
    // The columns that had to go are in the open row.
    assert_has(&text(page, ".detail .figures")?, "Allocations: 960");
    super::input::long_names_stay_within_the_page(page)
}

fn every_frame_can_be_read_in_light_and_dark(page: &mut Browser) -> Result<()> {
    let _saved = open(page, &server())?;
    search(page, "retry")?;
    page.click(".frame", "main")?;
    assert_eq!(page.texts(".frame.dim")?, ["all: 976.6 KiB", "start", "leak", "remember", "xmalloc"]);
    // The least contrast ratio, as WCAG defines it.
    let contrast = "{
        const luminance = (colour) => colour.match(/[\\d.]+/g).slice(0, 3).map((part) => part / 255)
            .map((part) => (part <= 0.04045 ? part / 12.92 : ((part + 0.055) / 1.055) ** 2.4))
            .reduce((sum, part, at) => sum + part * [0.2126, 0.7152, 0.0722][at], 0.05);
        Math.min(...[...document.querySelectorAll('.frame')].map((box) => getComputedStyle(box)).map((style) => {
            const ratio = luminance(style.color) / luminance(style.backgroundColor);
            return style.opacity === '1' ? Math.max(ratio, 1 / ratio) : 1;
        }))
    }";
    let mut backgrounds = Vec::new();
    for scheme in ["light", "dark"] {
        let features = json!({ "features": [{ "name": "prefers-color-scheme", "value": scheme }] });
        page.call("Emulation.setEmulatedMedia", features)?;
        let least = page.eval(contrast)?;
        assert!(least.as_f64() > Some(4.5), "{least} in {scheme} mode");
        backgrounds.push(page.eval("getComputedStyle(document.body).backgroundColor")?);
    }
    assert_ne!(backgrounds[0], backgrounds[1]);
    Ok(())
}
