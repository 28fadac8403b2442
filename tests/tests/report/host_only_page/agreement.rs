//! The graph, the table and the buttons show the same figures.

use super::*;

#[test]
fn figures_agree() -> Result<()> {
    let scenarios: [Scenario; 11] = [
        labels::a_line_or_an_offset_matches_only_when_whole,
        labels::stacks_that_look_the_same_are_one,
        labels::a_call_is_named_by_its_share_of_the_caller,
        processes::the_chart_has_what_running_processes_held,
        processes::the_table_follows_the_figure_and_a_pid_leads_to_its_stacks,
        processes::trends_are_whole_beside_every_column,
        rows_sum_the_stacks_that_match,
        names_as_they_are_printed_and_pids_match,
        a_difference_shows_what_grew_in_each_figure,
        the_peak_is_named_and_leads_to_its_stacks,
        what_is_left_out_or_merged_is_counted,
    ];
    play(Browser::chromium()?, &scenarios)
}

pub fn rows_sum_the_stacks_that_match(page: &mut Browser) -> Result<()> {
    let _saved = open(page, &server())?;
    assert_eq!(page.texts("#metrics b")?, ["976.6 KiB", "1,700", "7.1 MiB", "101,700"]);
    assert_total(page, "976.6 KiB")?;
    assert_eq!(rows(page)?, ["leak app.c:50: 683.6 KiB", "remember app.c:40: 293.0 KiB"]);

    // It is only in the lighter of the caller's two stacks.
    search(page, "RETR")?;
    assert_eq!(text(page, "#matched")?, "Matches 195.3 KiB (20.0%)");
    assert_eq!((page.texts(".frame.match")?, width(page, "retry")?), (vec!["retry".into()], json!(20)));
    assert_eq!(rows(page)?, ["leak app.c:50: 195.3 KiB"]);
    page.click(".site", "leak")?;
    assert_eq!(page.texts(".detail li > :first-child")?, ["xmalloc", "leak", "retry", "serve", "main"]);

    // And this only in the heavier.
    search(page, "app.c:10")?;
    assert_eq!(rows(page)?, ["leak app.c:50: 488.3 KiB"]);
    page.click("#only-matches", "")?;
    assert_eq!(
        (text(page, ".frame:first-child")?, width(page, "retry")?),
        ("matches: 488.3 KiB".into(), json!(0))
    );

    search(page, "leak")?;
    page.click("#grouping button", "By stack")?;
    assert_eq!(
        rows(page)?,
        ["leak app.c:50, via serve app.c:10: 488.3 KiB", "leak app.c:50, via retry app.c:60: 195.3 KiB"]
    );

    search(page, "scratch")?;
    assert_has(&text(page, "#matched")?, "No match under “Live bytes”");
    assert_eq!(page.texts("#matched button")?, ["Allocated bytes 6.1 MiB", "Allocations 100,000"]);
    page.click("#matched button", "Allocations")?;
    assert_eq!(text(page, "#matched")?, "Matches 100,000 (98.3%)");
    assert_eq!(rows(page)?, ["scratch app.c:30: 100,000"]);
    search(page, "absent")?;
    assert_eq!((text(page, "#matched")?, rows(page)?.len()), ("No stack matches.".into(), 0));
    Ok(())
}

fn names_as_they_are_printed_and_pids_match(page: &mut Browser) -> Result<()> {
    let mut sites = vec![site(1, 1, 100, &["f:19"]), site(1, 1, 20, &["f:19"]), site(1, 1, 3, &["g:1"])];
    (sites[0]["pid"], sites[1]["pid"], sites[2]["pid"]) = (4100.into(), 41000.into(), 4100.into());
    sites[0]["frames"][0]["file"] = "/src/app.c".into();
    sites[1]["frames"][0]["file"] = "/src/app.c".into();
    sites[2]["frames"][0] = json!({ "function": "f", "module": "/lib/libg.so", "function_offset": 0x189 });
    let mut profile = profile(sites);
    profile["processes"] = json!([{ "pid": 4100, "name": "web" }, { "pid": 41000, "name": "web" }]);
    let _saved = open(page, &profile)?;
    assert_eq!(rows(page)?, ["f app.c:19: 120 B", "f+0x189 in libg.so: 3 B"]);
    assert_has(&text(page, "#answer")?, "f at app.c:19");
    for (query, bytes) in [
        ("f+0x189", 3),
        ("f+0x189 in libg.so", 3),
        ("f at app.c:19", 120),
        ("f app.c:19", 120),
        ("f at /src/app.c:19 (app)", 120),
        ("f at app.c:19 [41000]", 20),
        ("4100", 103),
        ("web (pid 41000)", 20),
    ] {
        search(page, query)?;
        assert_has(&text(page, "#matched")?, &format!("Matches {bytes} B"));
        assert_has(&text(page, "#table-count")?, &format!("with {bytes} B"));
        assert!(!page.texts(".frame.match")?.is_empty(), "{query}");
    }
    page.click("#processes button", "41000")?;
    assert_eq!(rows(page)?, ["f app.c:19: 20 B"]);
    assert_eq!(page.texts(".frame.match")?, ["web (pid 41000)"]);
    Ok(())
}

fn a_difference_shows_what_grew_in_each_figure(page: &mut Browser) -> Result<()> {
    let saved = Saved::new(&server())?;
    let base = profile(vec![
        site(0, 40_000, 64, &["scratch:30", "serve:11", "main:1"]),
        site(1000, 1000, 300, &["remember:40", "start:20", "main:2"]),
        site(200, 200, 1000, &["xmalloc:5", "leak:50", "retry:60", "serve:12", "main:1"]),
        site(100, 100, 1000, &["xmalloc:5", "leak:50", "serve:10", "main:1"]),
    ]);
    saved.put("base.json", base.to_string())?;
    show(page, &saved, "--base base.json")?;
    assert_eq!(text(page, "#omissions li")?, "Not shown: 2 stacks that did not grow.");
    assert_total(page, "+390.6 KiB")?;
    assert_eq!(rows(page)?, ["leak app.c:50: +390.6 KiB"]);
    assert_eq!(page.texts(".site .before")?, ["293.0 KiB"]);

    page.click("#metrics button", "Allocations")?;
    assert_total(page, "+60,400")?;
    assert_eq!(rows(page)?, ["scratch app.c:30: +60,000", "leak app.c:50: +400"]);
    assert_eq!(page.texts(".site .before")?, ["40,000", "300"]);
    Ok(())
}

pub fn the_peak_is_named_and_leads_to_its_stacks(page: &mut Browser) -> Result<()> {
    let _saved = open(page, &spiky())?;
    assert_has(&text(page, "#headline")?, "a peak of 68.0 MiB after 1.5s");
    assert_eq!(text(page, "#answer")?, "88.2% of the peak comes from spike at app.c:70.");
    assert_total(page, "68.0 MiB")?;

    // Eight callers held more for longer, and no point of the history has the spike.
    assert_has(&text(page, "#timeline .legend button")?, "spike app.c:70");
    page.hover("circle.peak", "")?;
    let tip = page.texts("#tip > div")?;
    assert_eq!(tip[..3], ["Peak: 68.0 MiB after 1.5s", "3.0 MiB the rest", "60.0 MiB spike app.c:70"]);

    page.click("#metrics button", "Live bytes")?;
    page.click("#findings .link", "spike")?;
    assert_eq!(rows(page)?[0], "spike app.c:70: 60.0 MiB");
    assert!(is_in_sight(page, "document.querySelector('.detail .caller')")?);
    assert_eq!(page.texts(".detail li > :first-child")?, ["xmalloc", "spike", "sort", "main"]);
    page.click(".pager button", "›")?;
    assert_eq!(text(page, ".pager span")?, "Stack 2 of 2: 20.0 MiB (33.3%)");
    assert_eq!(page.texts(".detail li > :first-child")?[2], "merge");

    page.click("#metrics button", "Allocations")?;
    page.click("#peak-graph", "")?;
    assert_total(page, "68.0 MiB")?;
    assert_eq!([width(page, "sort")?, width(page, "merge")?, width(page, "warm_up")?], [59, 29, 0]);
    Ok(())
}

fn what_is_left_out_or_merged_is_counted(page: &mut Browser) -> Result<()> {
    let saved = Saved::new(&server())?;
    show(page, &saved, "--filter retry")?;
    assert_total(page, "195.3 KiB")?;
    assert_eq!(text(page, "#metrics [aria-pressed=true]")?, "Live bytes 195.3 KiB of 976.6 KiB");
    assert_has(&text(page, "#omissions")?, "3 stacks outside --filter");

    // Only the caller is known to be common to a merged site's stacks.
    show(page, &saved, "--group-by caller")?;
    assert_total(page, "976.6 KiB")?;
    assert_eq!([width(page, "leak")?, width(page, "serve")?], [70, 0]);

    let sites = (0..26_000).map(|line| site(1, 1, 100, &[&format!("f:{line}")]));
    let _saved = open(page, &profile(sites.collect()))?;
    assert_has(
        &text(page, "#warnings")?,
        "the 6,000 smallest stacks (585.9 KiB live in 6,000 blocks) are merged",
    );
    page.click("#metrics button", "Live blocks")?;
    assert_total(page, "26,000")?;
    assert_eq!(rows(page)?[..2], ["[smaller stacks, merged]: 1,000", "f app.c:0: 1"]);
    assert_eq!(width(page, "f")?, 77);
    Ok(())
}
