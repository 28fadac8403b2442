//! Profiles that are empty, damaged, hostile or from the first release.

use super::*;

#[test]
fn odd_profiles_open() -> Result<()> {
    let scenarios: [Scenario; 6] = [
        why::the_verdict_leads_and_the_stacks_can_be_reached,
        why::a_verdict_needs_no_site_and_no_process,
        an_empty_profile_says_so_and_lost_events_are_a_warning,
        long_names_stay_within_the_page,
        hostile_names_stay_text,
        a_profile_of_the_first_release_opens,
    ];
    play(Browser::chromium()?, &scenarios)
}

pub fn an_empty_profile_says_so_and_lost_events_are_a_warning(page: &mut Browser) -> Result<()> {
    let _saved = open(page, &profile(Vec::new()))?;
    assert_has(&text(page, "#answer")?, "No allocation was seen");
    let headings =
        "[...document.querySelectorAll('h2')].filter((it) => it.offsetWidth).map((it) => it.textContent)";
    assert_eq!(page.eval(headings)?, json!(["About these figures"]));

    let mut lossy = server();
    lossy["lost"] = json!({ "events": 3, "stacks": 2 });
    let saved = open(page, &lossy)?;
    assert_has(&text(page, "#warnings")?, "Lost 3 events, so the live figures are uncertain");
    assert!(is_in_sight(page, "document.getElementById('warnings')")?);
    assert_has(&text(page, "#remarks")?, "2 stacks lost frames");

    show(page, &saved, "--filter absent")?;
    assert_has(&text(page, "#answer")?, "--filter");
    Ok(())
}

pub fn long_names_stay_within_the_page(page: &mut Browser) -> Result<()> {
    let (name, mut profile) = ("very_long".repeat(400), spiky());
    for at in 0..3 {
        let frame = &mut profile["sites"][at]["frames"][1];
        (frame["function"], frame["file"]) = (name.as_str().into(), format!("/{name}/app.c").into());
    }
    profile["processes"][0]["command"] = name.as_str().into();
    let _saved = open(page, &profile)?;
    let answer = text(page, "#answer")?;
    assert!(
        answer.ends_with("very_long at app.c:70.") && answer.contains('…') && answer.len() < 200,
        "{answer}"
    );
    page.click(".site", "very_long")?;
    page.click(".frame", "very_long")?;
    assert_eq!(too_wide(page)?, json!([]));
    Ok(())
}

fn hostile_names_stay_text(page: &mut Browser) -> Result<()> {
    let mut profile = hostile();
    let cause = json!({ "kind": "in_use", "bytes": 1, "caller": HOSTILE, "first_touch": false, "processes": 1, "callers": [HOSTILE] });
    let saved = Saved::new(&profile)?;
    let holder =
        json!({ "path": HOSTILE, "bytes": 1, "types": [{ "name": HOSTILE, "count": 1, "bytes": 1 }] });
    profile["verdict"] = json!({
        "kind": "in_use", "summary": HOSTILE, "next_steps": [HOSTILE], "causes": [cause], "holders": [holder],
    });
    let _saved = open(page, &profile)?;
    page.click(".site", "")?;
    page.click(".frame", "<script>")?;
    for selector in
        ["#answer", "#holders", "#code", "#next", "#remarks", ".detail", "#processes", "#frame-figures"]
    {
        assert_has(&text(page, selector)?, "</script><script>alert(1)</script><img src=x");
    }
    assert_eq!(page.eval("[document.scripts.length, document.images.length]")?, json!([2, 0]));

    saved.report("-o heap.svg")?;
    page.load(&saved.path("heap.svg"))?;
    assert_eq!(page.texts("parsererror, img")?, [""; 0]);
    let titles = text(page, "#frames title")?;
    assert_has(&titles, "<script>alert(1)</script>");
    assert_has(&titles, "all (300 bytes, 100%)");
    Ok(())
}

fn a_profile_of_the_first_release_opens(page: &mut Browser) -> Result<()> {
    let released = std::fs::read(heaptrace_tests::workspace().join("tests/data/profile-v1.json"))?;
    let saved = open(page, &serde_json::from_slice(&released)?)?;
    super::traced::assert_page_says_what_text_says(page, &saved)
}
