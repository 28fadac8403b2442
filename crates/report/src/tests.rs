//! Every format gives the same figures, and none calls a process that has exited "still growing".

use std::collections::BTreeMap;
use std::sync::Arc;

use heaptrace_profile::testing::{profile, seeded, site};
use heaptrace_profile::units::{bytes, count};
use heaptrace_profile::{GroupBy, History, Process, Totals};
use proptest::prelude::*;
use prost::Message;
use serde_json::Value;

use super::weight::METRICS;
use super::*;

const FORMATS: [Format; 6] =
    [Format::Text, Format::Json, Format::Html, Format::Folded, Format::Svg, Format::Pprof];

/// The figures of [`METRICS`], by the function that is the caller.
type ByCaller = BTreeMap<String, [u64; 4]>;
/// The process, the frames, the live blocks and their size.
type Stack = (u32, String, u64, u64);

fn render(format: Format, group_by: Option<GroupBy>, now: &Profile, base: Option<&Profile>) -> Vec<u8> {
    let style =
        ReportOptions { format: Some(format), group_by, max_entries: Some(0), ..Default::default() }.style();
    let mut out = Vec::new();
    style.write(now, base.map_or(Baseline::None, Baseline::Base), &mut out).unwrap();
    out
}

/// Two processes of one program.
fn recording(stacks: &[Stack], started_unix_ms: u64) -> Profile {
    let mut whole = profile(stacks.iter().map(|(pid, frames, live, size)| {
        let mut site = Site { pid: *pid, ..site(*live, frames) };
        (site.totals.live_bytes, site.totals.alloc_bytes) = (Some(live * size), (live + 1) * size);
        site
    }));
    whole.measured.processes.push(Process { pid: 8, ..whole.measured.processes[0].clone() });
    whole.method.capture.started_unix_ms = started_unix_ms;
    whole
}

fn is_caller(name: &str) -> bool {
    name.starts_with("own_")
}

fn by_caller(rows: impl IntoIterator<Item = (String, [u64; 4])>) -> ByCaller {
    let mut sums = ByCaller::new();
    for (caller, figures) in rows {
        sums.entry(caller).or_default().iter_mut().zip(figures).for_each(|(sum, figure)| *sum += figure);
    }
    sums.retain(|_, figures| *figures != [0; 4]);
    sums
}

fn figures(totals: &Totals) -> [u64; 4] {
    METRICS.map(|metric| totals.get(metric))
}

fn of_profile(profile: &Profile) -> ByCaller {
    by_caller(profile.sites.iter().map(|site| {
        let caller = site.frames.iter().map(|frame| frame.label()).find(|name| is_caller(name));
        (caller.unwrap().into(), figures(&site.totals))
    }))
}

fn page_data(page: &str) -> Value {
    let data = page.split_once("type=\"application/json\">").unwrap().1;
    serde_json::from_str(data.split_once("</script>").unwrap().0).unwrap()
}

fn of_page(data: &Value, list: &str, field: &str) -> ByCaller {
    let index = |value: &Value| value.as_u64().unwrap() as usize;
    by_caller(data[list].as_array().unwrap().iter().map(|row| {
        let frame = &data["frames"][index(&row["frames"][index(&row["caller"])])];
        let caller = data["strings"][index(&frame[0])].as_str().unwrap();
        (caller.into(), std::array::from_fn(|at| row[field][at].as_u64().unwrap()))
    }))
}

fn of_pprof(packed: &[u8]) -> ByCaller {
    let mut plain = Vec::new();
    io::copy(&mut flate2::read::GzDecoder::new(packed), &mut plain).unwrap();
    let message = pprof::proto::Profile::decode(&plain[..]).unwrap();
    let name = |id: &u64| {
        let function = message.locations[*id as usize - 1].lines[0].function_id;
        message.strings[message.functions[function as usize - 1].name as usize].clone()
    };
    by_caller(message.samples.iter().map(|sample| {
        let caller = sample.location_ids.iter().map(name).find(|name| is_caller(name));
        (caller.unwrap(), [3, 2, 1, 0].map(|at| sample.values[at] as u64))
    }))
}

/// For lines that have a caller among their words, and its live bytes in the last word that is a number.
fn of_lines<'a>(lines: impl Iterator<Item = &'a str>) -> ByCaller {
    by_caller(lines.filter_map(|line| {
        let words = || line.split([';', ' ', '(']);
        let live = words().rev().find_map(|word| word.replace(',', "").parse().ok())?;
        Some((words().find(|word| is_caller(word))?.into(), [live, 0, 0, 0]))
    }))
}

fn stacks() -> impl Strategy<Value = Vec<Stack>> {
    // Even the least is wide enough for an SVG to draw.
    prop::collection::vec((7..9u32, "(xmalloc:1 )?own_[abc]:1 [de]:[12] main:1", 0..6u64, 1..9u64), 0..14)
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn every_format_gives_each_caller_the_same_figures(
        now in stacks(),
        base in prop::option::weighted(0.75, stacks()),
        is_same_trace: bool,
        group_by in prop::sample::select(vec![None, Some(GroupBy::Stack), Some(GroupBy::Caller)]),
    ) {
        let (now, base) = (recording(&now, 1), base.map(|it| recording(&it, 2 - u64::from(is_same_trace))));
        let before = base.as_ref().map(of_profile).unwrap_or_default();
        let expected = by_caller(of_profile(&now).into_iter().map(|(caller, is)| {
            let was = before.get(&caller).copied().unwrap_or_default();
            (caller, std::array::from_fn(|at| is[at].saturating_sub(was[at])))
        }));
        let holders = || expected.clone().into_iter().filter(|(_, figures)| figures[0] > 0);
        let live = by_caller(holders().map(|(caller, figures)| (caller, [figures[0], 0, 0, 0])));
        let total: [u64; 4] = std::array::from_fn(|at| expected.values().map(|figures| figures[at]).sum());
        let text = |format| String::from_utf8(render(format, group_by, &now, base.as_ref())).unwrap();

        let json: Profile = serde_json::from_str(&text(Format::Json)).unwrap();
        let listed = if base.is_some() { by_caller(holders()) } else { expected.clone() };
        prop_assert_eq!((of_profile(&json), figures(&json.totals)), (listed, total));
        prop_assert_eq!(&of_pprof(&render(Format::Pprof, group_by, &now, base.as_ref())), &expected);
        prop_assert_eq!(&of_lines(text(Format::Folded).lines()), &live);
        let svg = text(Format::Svg);
        let titles = svg.split("<title>").skip(1).filter_map(|rest| rest.split(" bytes").next());
        prop_assert_eq!(&of_lines(titles), &live);

        let page = page_data(&text(Format::Html));
        prop_assert_eq!(&of_page(&page, "stacks", "figures"), &expected);
        prop_assert_eq!(&of_page(&page, "callers", "figures"), &expected);
        let report = String::from_utf8(render(Format::Text, None, &now, base.as_ref())).unwrap();
        prop_assert_eq!(report.lines().next(), page["headline"].as_str());
        let sign = if base.is_some() { "+" } else { "" };
        prop_assert_eq!(report.lines().filter(|line| line.starts_with('#')).count(), live.len());
        for (caller, [size, blocks, ..]) in holders() {
            let mut lines = report.lines().skip_while(|line| !(line.starts_with('#') && line.contains(&caller)));
            let amount = format!(" {sign}{} live in {sign}{} block", bytes(size), count(blocks));
            prop_assert!(lines.next().unwrap().contains(&amount), "{amount} in {report}");
            if base.is_some() {
                let was = of_page(&page, "callers", "base").get(&caller).map_or(0, |figures| figures[0]);
                prop_assert_eq!(was, before.get(&caller).map_or(0, |figures| figures[0]));
                let was = format!("was {};", bytes(was));
                prop_assert!(lines.next().unwrap().contains(&was), "{was} in {report}");
            }
        }
    }
}

#[test]
fn a_rebuilt_function_is_one_caller_on_the_page_as_in_text() {
    let built = |build: &str, sites: [Site; 2]| {
        let mut whole = profile(sites);
        let frames = whole.sites.iter_mut().flat_map(|site| &mut site.frames);
        frames.for_each(|frame| Arc::make_mut(frame).build_id = Some(build.into()));
        whole
    };
    let base = built("aa", [site(1, "own_a:1 d:1"), site(1, "own_a:2 e:1")]);
    let now = built("bb", [site(3, "own_a:3 d:1"), site(4, "own_a:4 e:1")]);
    let page = page_data(&String::from_utf8(render(Format::Html, None, &now, Some(&base))).unwrap());
    let callers = page["callers"].as_array().unwrap();
    assert_eq!(callers.iter().map(|row| &row["figures"][0]).collect::<Vec<_>>(), [500]);
}

#[test]
fn what_has_exited_grew_and_is_not_still_growing() {
    let (mut cache, mut leak) = (site(90, "cache:1"), site(10, "leak:1"));
    (cache.history, leak.history) = (vec![9000; 11], (0..=10).map(|second| second * 100).collect());
    let mut whole = profile([cache, leak.clone()]);
    whole.history = Some(History {
        step_ms: 1000,
        bytes: leak.history.iter().map(|it| it + 9000).collect(),
        ..History::default()
    });
    let text = |format, profile: &Profile| {
        String::from_utf8_lossy(&render(format, None, profile, None)).into_owned()
    };
    assert!(text(Format::Text, &whole).contains("Still growing by 100 B/s: leak"));
    // As earlier releases saved it: the leak is cut, and only a highlight tells of it.
    let mut cut = Selection { max_entries: Some(1), ..Default::default() }.select(&whole, Baseline::None);

    for exited in [&mut whole, &mut cut] {
        exited.processes[0].exited = true;
        assert!(text(Format::Text, exited).contains("Grew until exit by 100 B/s: leak"));
        for format in FORMATS {
            let report = text(format, exited).to_lowercase();
            for words in ["still growing", "\"kind\":\"growing\"", "\"growing\":[{", "[\"growing\","] {
                assert!(!report.contains(words), "{words} in {format:?}");
            }
        }
    }

    // A caller that a running process shares still grows, and the exited one's own stack does not.
    whole.measured.processes.push(Process { pid: 8, exited: false, ..whole.measured.processes[0].clone() });
    whole.sites.push(Site { pid: 8, ..leak });
    assert!(text(Format::Text, &whole).contains("still growing, 200 B/s"));
    let json: Value = serde_json::from_str(&text(Format::Json, &whole)).unwrap();
    assert_eq!([1, 2].map(|at| &json["sites"][at]["trend"]["kind"]), ["grew", "growing"]);
}
