use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use heaptrace_binary::symbols::{Code, Location};
use heaptrace_common::event::{Call, Header, flag, kind};
use heaptrace_common::probe::Function;
use heaptrace_profile::limits::Limits;
use heaptrace_profile::{Frame, GapKind, Note, Profile, SavedNote};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::entry::{Entry, Event, Line, Mark, ReturnAddress, Stack};
use super::heap::Heap;
use super::{Format, Queue, json, text};

const FUNCTIONS: [&str; 3] = ["plain", "_ZN5cache5Table4growEi", "Lapp/Main;::run(I)V"];
const SHOWN: [&str; 3] = ["plain", "cache::Table::grow(int)", "Lapp/Main;::run(I)V"];
const MODULES: [Option<&str>; 3] = [Some("/opt/my app (old)/a+b [1]"), Some("/lib/libc++.so.1"), None];

/// An allocator with few addresses, whose threads can be caught in the middle of a `realloc`.
#[derive(Default)]
struct Model {
    events: Vec<(Call, usize)>,
    /// Sizes and sites.
    live: BTreeMap<u64, (u64, usize)>,
    resizing: BTreeMap<u32, (u64, (u64, usize), bool)>,
}

/// A thread, a choice of call, an address, a size and a site.
type Step = (u32, u8, u64, u64, usize);

fn steps() -> impl Strategy<Value = Vec<Step>> {
    prop::collection::vec((1..4u32, 0..4u8, 1..6u64, 1..50u64, 0..3usize), 0..80)
}

impl Model {
    fn run(steps: &[Step]) -> Self {
        let mut model = Self::default();
        steps.iter().for_each(|step| model.step(*step));
        model.resizing.clone().into_keys().for_each(|tid| model.step((tid, 0, 100 + u64::from(tid), 7, 0)));
        model
    }

    fn step(&mut self, (tid, choice, address, size, site): Step) {
        let mut send = |kind, function: Function, flags, address, old_address| {
            let header = Header { kind, function: function as u8, flags, pid: 1, tid, ..Header::default() };
            self.events
                .push((Call { header, address, size, old_address, count: 1, ..Call::default() }, site));
        };
        let is_held = self.resizing.values().any(|(held, _, fails)| *held == address && *fails);
        match (self.resizing.get(&tid).copied(), self.live.get(&address).copied()) {
            (Some((old, block, true)), _) => {
                send(kind::FAILED, Function::Realloc, flag::SETTLES, 0, old);
                self.resizing.remove(&tid);
                self.live.insert(old, block);
            }
            _ if is_held => {}
            (Some((old, ..)), None) => {
                send(kind::ALLOC, Function::Realloc, flag::SETTLES, address, old);
                self.resizing.remove(&tid);
                self.live.insert(address, (size, site));
            }
            (Some(_), Some(_)) => {}
            (None, None) => {
                send(
                    kind::ALLOC,
                    if choice == 0 { Function::Calloc } else { Function::Malloc },
                    0,
                    address,
                    0,
                );
                self.live.insert(address, (size, site));
            }
            (None, Some(block)) => {
                self.live.remove(&address);
                if choice == 0 {
                    return send(kind::FREE, Function::Free, 0, address, 0);
                }
                send(kind::SET_ASIDE, Function::Malloc, 0, address, 0);
                self.resizing.insert(tid, (address, block, choice == 1));
            }
        }
    }

    fn leaks(&self) -> [u64; 3] {
        [0, 1, 2].map(|site| self.live.values().filter(|block| block.1 == site).map(|block| block.0).sum())
    }

    fn log(&self, format: Format) -> Vec<u8> {
        let mut heap = Heap::default();
        let mut entries = vec![Event::Init { pid: 1, name: "app".into(), stack_depth: 9 }.into()];
        for (call, site) in &self.events {
            let Some((effect, _)) = heap.apply(call, *site as u32) else { continue };
            assert_eq!(effect.mark, None);
            let stack = Some(stack(*site, format));
            entries.push(Entry::Call(Line {
                pid: 1,
                tid: 1,
                time_ns: 0,
                effect,
                statm: "1 2".into(),
                stack,
            }));
        }
        assert_eq!(heap.live.requested, self.leaks().iter().sum::<u64>());
        entries.push(Event::Fini { pid: 1, live: heap.live, calls: Default::default() }.into());
        let (mut out, mut text, json) = (Vec::new(), text::Text::default(), json::Json::new());
        for entry in &entries {
            if format == Format::Text { text.write(entry, &mut out) } else { json.write(entry, &mut out) }
                .unwrap();
        }
        out
    }
}

fn stack(site: usize, format: Format) -> Arc<Stack> {
    let frames = [Arc::new(Frame {
        function: Some(if format == Format::Text { FUNCTIONS } else { SHOWN }[site].into()),
        function_offset: Some(4),
        module: MODULES[site].map(Into::into),
        address: 0x1000,
        ..Frame::default()
    })];
    let text = if format == Format::Text { text::frames(&frames) } else { json::frames(&frames) };
    let location = Location { address: 0x1000, code: Code::Unmapped };
    let address = ReturnAddress {
        position: crate::recording::Position::Native { location, is_interpreters: false },
        text: OnceLock::from(text.into_bytes().into_boxed_slice()),
    };
    Arc::new(Stack { addresses: vec![Arc::new(address)], incomplete: None })
}

fn leaks(profile: &Profile) -> [u64; 3] {
    [0, 1, 2].map(|index| {
        let wanted = (Some(SHOWN[index]), MODULES[index]);
        let is_it = |frame: &Frame| (frame.function.as_deref(), frame.module.as_deref()) == wanted;
        let sites = profile.sites.iter().filter(|site| matches!(&site.frames[..], [only] if is_it(only)));
        sites.filter_map(|site| site.totals.live_bytes).sum()
    })
}

fn read(log: &[u8]) -> anyhow::Result<Profile> {
    super::read::read(log, Limits::Enforced)
}

#[test]
fn a_log_is_judged_by_the_data_of_its_notes() {
    for format in [Format::Text, Format::Json] {
        for (note, gap) in [
            (Note::PythonPools, Some(GapKind::PythonPools)),
            (Note::CutShort, Some(GapKind::CutShort)),
            (Note::MissedFrees(1), None),
            (Note::Text("Words.".into(), Default::default()), Some(GapKind::Unclassified)),
        ] {
            let entry = Event::Note(SavedNote::new(&note, "Words.".into())).into();
            let mut log = Model::run(&[]).log(format);
            match format {
                Format::Text => text::Text::default().write(&entry, &mut log).unwrap(),
                Format::Json => json::Json::new().write(&entry, &mut log).unwrap(),
            }
            let profile = read(&log).unwrap();
            assert_eq!(
                (profile.all_gaps(), profile.notes),
                (Vec::from_iter(gap.map(Into::into)), vec![note])
            );
        }
    }
}

fn formats() -> impl Strategy<Value = Format> {
    prop_oneof![Just(Format::Text), Just(Format::Json)]
}

fn skipped_lines(profile: &Profile) -> u64 {
    profile.notes.iter().map(|note| if let Note::SkippedLines(lines, _) = note { *lines } else { 0 }).sum()
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 400, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_log_reads_back_as_its_leaks(steps in steps(), format in formats()) {
        let model = Model::run(&steps);
        let profile = read(&model.log(format)[..]).unwrap();
        prop_assert_eq!(leaks(&profile), model.leaks());
        prop_assert_eq!(profile.totals.live_count, Some(model.live.len() as u64));
        prop_assert_eq!(profile.notes, []);
    }

    #[test]
    fn the_order_and_spacing_of_keys_change_nothing(steps in steps(), indented: bool) {
        let log = Model::run(&steps).log(Format::Json);
        let mut sorted = String::new();
        for object in serde_json::Deserializer::from_slice(&log).into_iter::<serde_json::Value>() {
            let mut object = object.unwrap();
            object.sort_all_objects();
            sorted += &if indented { format!("{object:#}\n") } else { format!(" {object}\n").replace("\":", "\" : ") };
        }
        prop_assert!(super::read::is_log(sorted.as_bytes()));
        prop_assert_eq!(read(sorted.as_bytes()).unwrap(), read(&log).unwrap());
    }

    #[test]
    fn other_output_and_crlf_change_no_figure(
        steps in steps(),
        format in formats(),
        noise in prop::collection::vec(prop::option::weighted(0.2, "[a-z][a-z0-9 +:(#\\[]{0,20}"), 1..30),
    ) {
        let model = Model::run(&steps);
        let (mut mixed, mut added) = (String::new(), 0);
        for (line, noise) in String::from_utf8(model.log(format)).unwrap().lines().zip(noise.iter().cycle()) {
            added += u64::from(noise.is_some());
            mixed += &format!("{}{line}\r\n", noise.as_ref().map(|it| format!("{it}\n")).unwrap_or_default());
        }
        let profile = read(mixed.as_bytes()).unwrap();
        prop_assert_eq!(leaks(&profile), model.leaks());
        prop_assert_eq!(skipped_lines(&profile), added);
    }

    #[test]
    fn a_cut_log_counts_no_call_in_part(steps in steps(), format in formats(), cut in 0.0..1.0) {
        let log = Model::run(&steps).log(format);
        let first = memchr::memchr(b'\n', &log).unwrap() + 1;
        let last = memchr::memrchr(b'\n', &log[..log.len() - 1]).unwrap();
        let cut = first + ((last + 1 - first) as f64 * cut) as usize;
        let totals = |end: usize| read(&log[..end]).unwrap().totals;
        let before = memchr::memrchr(b'\n', &log[..cut]).unwrap() + 1;
        let after = cut + memchr::memchr(b'\n', &log[cut..]).unwrap() + 1;
        let profile = read(&log[..cut]).unwrap();
        prop_assert!([totals(before), totals(after)].contains(&profile.totals));
        prop_assert!(profile.notes.iter().any(|note| matches!(note, Note::LogCutOff | Note::LogLacksFini)));
    }

    #[test]
    fn damage_never_panics(
        steps in steps(),
        format in formats(),
        damage in prop::collection::vec((any::<prop::sample::Index>(), prop::sample::select(vec![
            &b"\n"[..], b"\xff", b"-", b"18446744073709551615", b"\n# PROCESS 2\n", b"\n+ INIT [0:0]\n", b"(", b"]",
            b"\n# EXEC x\n", b"\n# LOST 18446744073709551615\n", b"\n+ malloc 18446744073709551615 0x1 [0:0]\n",
        ])), 0..12),
    ) {
        let mut log = Model::run(&steps).log(format);
        for (at, bytes) in damage {
            let at = at.index(log.len());
            log.splice(at..at, bytes.iter().copied());
        }
        if let Ok(profile) = read(&log[..]) {
            prop_assert!(profile.totals.live_bytes <= Some(profile.totals.alloc_bytes));
        }
    }

    #[test]
    fn the_queue_accounts_for_every_entry(bursts in prop::collection::vec((0..40u64, any::<bool>()), 0..20)) {
        let (queue, mut taken) = (Queue::new(8 * size_of::<Entry>() as u64), Vec::new());
        let mut sent = 0;
        for (count, is_read) in bursts {
            queue.send((sent..sent + count).map(|number| Event::Lost(number).into()));
            sent += count;
            if is_read {
                queue.receive(&mut taken, Duration::ZERO);
            }
        }
        queue.close();
        while queue.receive(&mut taken, Duration::ZERO) {}
        let mut next = 0;
        for entry in taken {
            match entry {
                Entry::Dropped(count) => next += count,
                Entry::Event(event) if matches!(*event, Event::Lost(number) if number == next) => next += 1,
                _ => prop_assert!(false, "entry {next} is out of place"),
            }
        }
        prop_assert_eq!(next, sent);
    }
}

#[test]
fn json_that_the_program_prints_is_skipped() {
    let model = Model::run(&[(1, 1, 1, 10, 0), (1, 1, 2, 20, 1)]);
    let printed =
        ["{", "{\n\"a\": 1\n}", r#"{"at":1,"event":"exec"}"#, r#"{"at":1,"event":"lost"}"#, "{\n\"a\": {"];
    for format in [Format::Text, Format::Json] {
        let log = String::from_utf8(model.log(format)).unwrap();
        for text in printed {
            let mixed = log
                .replace("\n+", &format!("\n{text}\n+"))
                .replace("}\n{\"event\":\"", &format!("}}\n{text}\n{{\"event\":\""));
            let profile = read(mixed.as_bytes()).unwrap();
            assert_eq!(leaks(&profile), [10, 20, 0], "{mixed}");
            assert_eq!(skipped_lines(&profile), 3 * text.lines().count() as u64, "{mixed}");
        }
    }
}

#[test]
fn only_a_second_free_with_nothing_between_is_double() {
    let mut heap = Heap::default();
    let apply = |heap: &mut Heap, kind, flags| {
        let function = if kind == kind::FREE { Function::Free } else { Function::Malloc } as u8;
        let header = Header { kind, function, flags, ..Header::default() };
        heap.apply(&Call { header, address: 16, ..Call::default() }, 1).map(|(effect, _)| effect.mark)
    };
    assert_eq!(apply(&mut heap, kind::FREE, 0), Some(Some(Mark::Foreign)));
    assert_eq!(apply(&mut heap, kind::FREE, 0), Some(Some(Mark::DoubleFree)));
    apply(&mut heap, kind::ALLOC, 0);
    assert_eq!(apply(&mut heap, kind::FREE, 0), Some(None));
    // `operator delete` forwards to `free`.
    assert_eq!(apply(&mut heap, kind::FREE, flag::REPEATED), None);
    heap.forget_freed();
    assert_eq!(apply(&mut heap, kind::FREE, 0), Some(Some(Mark::Foreign)));
}
