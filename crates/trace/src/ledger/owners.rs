//! Which blocks came from which of mimalloc's heaps, since a heap can be freed whole.

use foldhash::HashMap;
use heaptrace_common::event::{Call, kind};

use super::Settings;
use super::blocks::Block;
use super::process::ProcessLedger;
use super::weight::Amount;

/// The heap's address, and the thread. A heap ends unseen with its thread, and another's may then get that address.
type Owner = (u64, u32);

#[derive(Default)]
pub(super) struct Owners {
    /// The last block that a heap gave at each address. It may have been freed since.
    by_address: HashMap<u64, (Owner, Block)>,
    addresses: HashMap<Owner, Vec<u64>>,
}

impl ProcessLedger {
    /// For a record that is about a heap.
    pub fn apply_to_heap(&mut self, call: &Call, settings: &Settings) {
        let owner = (call.address, call.header.tid);
        if call.header.kind == kind::IN_HEAP {
            let Some(block) = self.heap.table().get(call.size) else { return };
            if self
                .owners
                .by_address
                .insert(call.size, (owner, block))
                .is_none_or(|(before, _)| before != owner)
            {
                self.owners.addresses.entry(owner).or_default().push(call.size);
            }
            return;
        }
        for address in self.owners.addresses.remove(&owner).unwrap_or_default() {
            let known = self.owners.by_address.get(&address).filter(|(its, _)| *its == owner);
            let Some(&(_, block)) = known else { continue };
            self.owners.by_address.remove(&address);
            if call.header.kind == kind::HEAP_DESTROYED && self.heap.table().get(address) == Some(block) {
                self.heap.remove(address);
                self.remove_live(block.site, Amount::of(block.size(), settings.sampling));
            }
        }
    }
}
