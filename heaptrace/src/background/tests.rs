//! The protocol, against a conversation that the first release had with its own daemon.

use std::time::Duration;

use heaptrace_profile::GroupBy;
use heaptrace_report::{Format, ReportOptions};
use serde_json::Value;

use super::{Reply, Request};

/// Each request is followed by its reply. It must never be recorded again.
const RECORDED: &str = include_str!("../../../tests/data/daemon-v1.jsonl");

#[test]
fn requests_are_those_of_the_first_release() {
    let recorded: Vec<&str> = RECORDED.lines().step_by(2).collect();
    let every_option = ReportOptions {
        format: Format::Json,
        max_entries: Some(3),
        percentage: Some(90.0),
        sort_by_count: true,
        filter: Some("absent".into()),
        group_by: Some(GroupBy::Caller),
        wrappers: vec!["pool_*".into()],
        min_age: Some(Duration::from_millis(1500)),
        full_stacks: true,
        ..ReportOptions::default()
    };
    let capture = serde_json::from_str::<Value>(recorded[5]).unwrap()["On"].take();
    let requests = [
        Request::On(None),
        Request::Status,
        Request::Dump(ReportOptions::default()),
        Request::Dump(every_option),
        Request::Off,
        Request::On(Some(capture)),
        Request::Reset,
        Request::Stop,
    ];
    assert_eq!(requests.map(|request| serde_json::to_string(&request).unwrap())[..], recorded);
    for line in recorded {
        assert_eq!(serde_json::to_string(&serde_json::from_str::<Request>(line).unwrap()).unwrap(), line);
    }
}

#[test]
fn replies_keep_every_field_of_the_first_release() {
    for line in RECORDED.lines().skip(1).step_by(2) {
        let reply: Reply = serde_json::from_str(line).unwrap();
        assert_keeps(&serde_json::to_value(reply).unwrap(), &serde_json::from_str(line).unwrap());
    }
}

fn assert_keeps(now: &Value, kept: &Value) {
    match kept {
        Value::Object(fields) => fields.iter().for_each(|(name, kept)| assert_keeps(&now[name], kept)),
        Value::Array(items) => items.iter().enumerate().for_each(|(at, kept)| assert_keeps(&now[at], kept)),
        _ => assert_eq!(now, kept),
    }
}
