//! The metrics of `why --listen`, with a bounded number of series.

use std::sync::{Arc, Mutex, PoisonError};

use heaptrace_profile::holders::Holdings;
use heaptrace_profile::service::Charge;
use heaptrace_profile::{Kind, Kinds};

use super::metrics::{family, label};

const MOST_SERVICES: usize = 30;
const MOST_HOLDERS: usize = 20;

/// What is known of one service now.
#[derive(Default)]
pub struct Gauges<'a> {
    pub name: String,
    pub resident: Kinds,
    pub charge: Option<Charge>,
    pub holdings: Option<&'a Holdings>,
    pub restarts: Option<u64>,
}

/// The watch writes the page, and clients copy it.
#[derive(Clone, Default)]
pub struct SharedPage(Arc<Mutex<String>>);

impl SharedPage {
    pub fn get(&self) -> String {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// The first of the `services` get series.
    pub fn set(&self, services: &[Gauges]) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = render(services);
    }
}

type Series = Vec<(String, u64)>;

fn render(services: &[Gauges]) -> String {
    let (mut page, (shown, omitted)) = (String::new(), services.split_at(services.len().min(MOST_SERVICES)));
    let mut add = |name, help, of: &dyn Fn(&Gauges) -> Series| {
        let named = |it: &Gauges| {
            let service = format!("service=\"{}\"", label(&it.name));
            of(it).into_iter().map(move |(labels, value)| (service.clone() + &labels, value))
        };
        // Two names can read the same, and Prometheus would refuse the page.
        let mut series = std::collections::BTreeMap::<String, u64>::new();
        shown.iter().flat_map(named).for_each(|(labels, value)| *series.entry(labels).or_default() += value);
        family(&mut page, name, help, series.iter().map(|(labels, value)| (labels.as_str(), value)));
    };
    let one = |value: Option<u64>| Series::from_iter(value.map(|it| (String::new(), it)));
    add("resident_bytes", "Resident memory of the processes, by kind", &|it| by_kind(&it.resident));
    add("cgroup_bytes", "What the cgroup is charged for, by kind", &|it| {
        it.charge.iter().flat_map(|it| by_kind(&it.parts)).collect()
    });
    add("cgroup_working_set_bytes", "The charge less the inactive page cache", &|it| {
        one(it.charge.as_ref().map(|it| it.working_set_bytes))
    });
    add("cgroup_limit_bytes", "The cgroup's own limit", &|it| {
        one(it.charge.as_ref().and_then(|it| it.limit_bytes))
    });
    add("holder_bytes", "What the largest holders keep", &|it| {
        let mut holders = Vec::from_iter(it.holdings.iter().flat_map(|it| &it.holders));
        holders.sort_by_key(|it| std::cmp::Reverse(it.amount.bytes));
        holders
            .iter()
            .take(MOST_HOLDERS)
            .map(|it| (format!(",holder=\"{}\"", label(&it.path)), it.amount.bytes))
            .collect()
    });
    add("holders_time_seconds", "When the holders were read", &|it| {
        one(it.holdings.as_ref().map(|it| it.reading.unix_ms / 1000))
    });
    add("restarts_total", "How often the service has started again", &|it| one(it.restarts));
    family(
        &mut page,
        "omitted_services",
        "The services that have no series",
        [("", omitted.len())].into_iter(),
    );
    page
}

/// A kind has the name that it has in JSON.
fn by_kind(kinds: &Kinds) -> Series {
    kinds
        .iter()
        .map(|(kind, bytes): (&Kind, _)| (format!(",kind={}", serde_json::json!(kind)), *bytes))
        .collect()
}
