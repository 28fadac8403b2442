//! A `why` that is left running keeps its file and its metrics current, and outlasts a kill and a restart.

use heaptrace_tests::wait_until;

use super::*;
use crate::live::{address_in, get};

#[test]
fn a_kill_leaves_the_answer_from_just_before_it_and_a_restart_is_followed() -> Result<()> {
    let unit = unique("night") + ".service";
    let mut service = Service::start(&unit, &["heap"])?;
    service.group.limit(service.group.current()? + 43 * MIB)?;
    let file = service.disk.path().join("why.json");
    let mut watch =
        Trace::start(heaptrace()?.args(["why", &unit, "--duration=12h", "--listen=0", "-o"]).arg(&file))?;
    let address = address_in(&watch.stderr.text())?;
    let saved = || Some(serde_json::from_slice::<Value>(&std::fs::read(&file).ok()?).ok()?["verdict"].take());
    let held = || saved().and_then(|it| it["holders"][0]["bytes"].as_u64());
    (0..3).try_for_each(|_| service.grow())?;
    wait_until("the file to have it all", || Ok((held() >= Some(36 * MIB)).then_some(())))?;
    let (_, page) = get(&address, "/metrics")?;
    for series in [
        r#"heaptrace_holder_bytes{service="UNIT",holder="kept"} 377"#,
        r#"heaptrace_cgroup_bytes{service="UNIT",kind="anonymous"} 3"#,
    ] {
        assert!(page.contains(&series.replace("UNIT", &unit)), "{series}\n{page}");
    }

    service.process.send("")?;
    watch.stderr.wait_for_text("killed for memory")?;
    service.process = ready(&mut Service::command(&service.group, [&service.disk, &service.tmpfs])?)?;
    watch.stderr.wait_for_text("has started again")?;
    watch.stop()?.success()?;
    let verdict = saved().context("no report")?;
    service.assert_says(&verdict, "in_use", &["held by kept", "started again once", "ended in a kill"]);
    assert!(verdict["service"]["cgroup"]["end"]["bytes"].as_u64() >= Some(36 * MIB), "{verdict}");
    Ok(())
}
