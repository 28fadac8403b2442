//! The page of `why`, from a saved profile.

use super::*;

const MIB: u64 = 1 << 20;

fn with_verdict(mut profile: Value) -> Value {
    let [start, end] = [10, 50].map(|in_use| json!({ "in_use": in_use * MIB, "held_free": MIB }));
    profile["capture"] = json!({ "duration_ms": 4000 });
    profile["memory"] = json!({ "processes": 1, "start": start, "end": end });
    profile["memory_history"] =
        json!({ "readings": 2, "points": [{ "at_ms": 0, "bytes": start }, { "at_ms": 4000, "bytes": end }] });
    profile["verdict"] = json!({ "kind": "in_use", "summary": "It leaks.", "next_steps": ["Free it."] });
    profile
}

fn headings(page: &mut Browser) -> Result<Value> {
    page.eval("[...document.querySelectorAll('h2')].filter((it) => it.offsetWidth).map((it) => it.firstChild.textContent)")
}

pub fn the_verdict_leads_and_the_stacks_can_be_reached(page: &mut Browser) -> Result<()> {
    let mut profile = with_verdict(server());
    let cause = |caller: &str| json!({ "kind": "in_use", "bytes": 700_000, "caller": caller, "first_touch": false, "processes": 1, "callers": ["serve at app.c:10"] });
    let verdict = &mut profile["verdict"];
    verdict["causes"] = json!([cause("leak at app.c:50"), cause("untraced at app.c:99")]);
    verdict["holders"] = json!([{
        "path": "g_cache", "bytes": 45 * MIB, "growth_bytes": 39 * MIB,
        "types": [{ "name": "Entry", "count": 90, "bytes": 45 * MIB }],
    }]);
    verdict["reading"] = json!({ "heap_bytes": 48 * MIB, "swapped_bytes": MIB });
    let saved = open(page, &profile)?;
    let own = [
        "Verdict",
        "Resident memory by kind",
        "Resident memory",
        "Holders",
        "Code",
        "Next steps",
        "About these figures",
    ];
    let of_trace = ["The trace behind the verdict", "Flame graph", "Sites"];
    assert_eq!(headings(page)?, json!([&own[..], &of_trace].concat()));
    assert_eq!(page.texts("#verdict :is(.badge, #answer)")?, ["In use", "It leaks."]);
    assert_has(
        &text(page, "#resident .legend")?,
        "Held free by malloc: freed memory that malloc holds, not a leak",
    );
    assert_eq!(
        cells(page, "#holders")?,
        ["size|change|", "45.0 MiB|+39.0 MiB|g_cache\n45.0 MiB in 90 Entry", "3.0 MiB||in all the others"]
    );
    super::traced::assert_page_says_what_text_says(page, &saved)?;

    // Only a line whose stacks are on the page is a link.
    assert_eq!(page.texts("#code button")?, ["in use, allocated by leak at app.c:50"]);
    assert_total(page, "976.6 KiB")?;
    page.click("#code button", "")?;
    assert_eq!(rows(page)?, ["leak app.c:50: 683.6 KiB"]);
    assert!(is_in_sight(page, "document.querySelector('.frame.match')")?);
    page.click("#to-trace", "")?;
    assert!(is_in_sight(page, "document.querySelector('.frame')")?);
    Ok(())
}

pub fn a_verdict_needs_no_site_and_no_process(page: &mut Browser) -> Result<()> {
    let saved = open(page, &with_verdict(profile(Vec::new())))?;
    assert_eq!(
        headings(page)?,
        json!(["Verdict", "Resident memory by kind", "Resident memory", "Next steps"])
    );
    assert_eq!(page.texts("#to-trace")?.len(), 0);
    super::traced::assert_page_says_what_text_says(page, &saved)
}
