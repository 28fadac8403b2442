//! Pages of several processes, some of which have exited.

use super::*;

const MIB: u64 = 1 << 20;

/// Two workers ran one after the other and freed nothing. Their parent leaks, and a helper has freed all it took.
fn workers() -> Value {
    let of = |pid: u32, mut site: Value, mebibytes: fn(u64) -> u64| {
        (site["pid"], site["history"]) = (pid.into(), (0..12).map(|point| mebibytes(point) * MIB).collect());
        site
    };
    let mut sites = vec![
        of(11, site(30, 30, MIB, &["work:5", "main:1"]), |point| if point >= 1 { 30 } else { 0 }),
        of(12, site(40, 40, MIB, &["work:5", "main:1"]), |point| if point >= 5 { 40 } else { 0 }),
        of(10, site(11, 50, MIB, &["leak:7", "main:2"]), |point| point),
        of(13, site(0, 9_000_000, 64, &["scratch:9", "main:3"]), |_| 0),
    ];
    sites[0]["left_behind"] = json!([{ "point": 4, "bytes": 30 * MIB }]);
    sites[1]["left_behind"] = json!([{ "point": 8, "bytes": 40 * MIB }]);
    (sites[1]["bytes_at_peak"], sites[2]["bytes_at_peak"]) = ((40 * MIB).into(), (7 * MIB).into());
    let sum = |point: usize| sites.iter().map(|site| site["history"][point].as_u64().unwrap()).sum::<u64>();
    let left = |point: usize| [0, 30, 70][point / 4] * MIB;
    let history = json!({
        "step_ms": 1000, "bytes": Value::from_iter((0..12).map(sum)), "left_behind": Value::from_iter((0..12).map(left)),
    });
    let process = |site: &Value| json!({ "pid": site["pid"], "name": "report-generator", "exited": site["pid"] != 10, "totals": site });
    let processes = sites.iter().map(process).collect();
    let mut profile = profile(sites);
    (profile["history"], profile["processes"]) = (history, processes);
    profile["capture"] = json!({ "duration_ms": 11_000 });
    profile["peak"] = json!({ "at_ms": 7200, "bytes": 47 * MIB });
    profile
}

/// The chart's description, which has its highest total.
pub fn chart(page: &mut Browser) -> Result<Value> {
    page.eval("document.querySelector('#timeline svg').getAttribute('aria-label')")
}

pub fn the_chart_has_what_running_processes_held(page: &mut Browser) -> Result<()> {
    let saved = open(page, &workers())?;
    assert_eq!(chart(page)?, "Live bytes by caller; at most 47.0 MiB");
    assert_has(&text(page, "#timeline .hint")?, "The 70.0 MiB that such processes had not freed");

    saved.put("work.supp", "leak:work\n")?;
    saved.report("--suppress work.supp -o rest.json")?;
    let rest: Value = serde_json::from_slice(&std::fs::read(saved.path("rest.json"))?)?;
    assert_eq!(rest["history"]["left_behind"], json!(vec![0; 12]));

    let mut earlier = workers();
    for pointer in ["/history", "/sites/0", "/sites/1"] {
        earlier.pointer_mut(pointer).unwrap().as_object_mut().unwrap().remove("left_behind");
    }
    let _saved = open(page, &earlier)?;
    assert_has(&text(page, "#timeline .hint")?, "does not say when its processes exited");
    assert_eq!(page.texts("circle.peak")?.len(), 0);
    Ok(())
}

pub fn the_table_follows_the_figure_and_a_pid_leads_to_its_stacks(page: &mut Browser) -> Result<()> {
    let _saved = open(page, &workers())?;
    let ranked = |page: &mut Browser| -> Result<Vec<String>> {
        let (pids, figures) = (page.texts("#processes td:first-child")?, page.texts("#processes td.chosen")?);
        Ok(pids.iter().zip(figures).map(|(pid, figure)| format!("{pid}: {figure}")).collect())
    };
    assert_eq!(ranked(page)?, ["12: 40.0 MiB", "11: 30.0 MiB", "10: 11.0 MiB", "13: 0 B"]);
    page.click("#metrics button", "Allocations")?;
    assert_eq!(ranked(page)?, ["13: 9,000,000", "10: 50", "12: 40", "11: 30"]);
    page.click("#processes th button", "At the peak")?;
    assert_eq!(ranked(page)?[..2], ["12: 40.0 MiB", "10: 7.0 MiB"]);

    // It had nothing at the peak.
    page.click("#processes td button", "13")?;
    assert_eq!(rows(page)?, ["scratch app.c:9: 549.3 MiB"]);
    assert_eq!(page.texts(".frame.match")?, ["report-generator (pid 13)"]);
    assert!(is_in_sight(page, "document.querySelector('.frame.match')")?);
    Ok(())
}

pub fn trends_are_whole_beside_every_column(page: &mut Browser) -> Result<()> {
    let _saved = open(page, &workers())?;
    for figure in ["Live bytes", "Allocations"] {
        page.click("#metrics button", figure)?;
        assert_eq!(too_wide(page)?, json!([]));
        assert_has(&cells(page, "#sites")?.join("\n"), "still growing, 1.0 MiB/s");
        assert_eq!(
            page.eval(
                "[...document.querySelectorAll('.site :is(.badge, .chosen)')].every((it) => it.offsetWidth)"
            )?,
            true
        );
    }
    Ok(())
}
