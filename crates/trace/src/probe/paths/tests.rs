use std::fs::File;
use std::process::Command;

use heaptrace_binary::unwind::Table;
use heaptrace_os::elf::Module;

use crate::probe::allocator::{Allocator, Pool};

/// The end-to-end tests trace the same program, but only on the host's architecture.
#[test]
fn a_replaced_new_is_judged_on_aarch64() {
    let source = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/programs/replaced_new.cpp");
    for (flags, is_probed, is_named) in [
        ("-DMAPPED", true, true),
        ("-DMAPPED -static-libstdc++", true, true),
        ("-DMAPPED -DHEADER=16", false, true),
        ("-DMAPPED -DSCRATCH", false, true),
        ("-DHEADER=16", false, false),
        ("-static-libstdc++", false, false),
    ] {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("program");
        let mut compiler = Command::new("aarch64-linux-gnu-g++");
        compiler.args(["-O2", source]).args(flags.split(' ')).arg("-o").arg(&path);
        assert!(compiler.status().expect("no cross compiler; run `cargo xtask setup`").success());
        let module = Module::new(File::open(&path).unwrap(), path, None).unwrap();
        let table = Table::read(&module);
        let found = Allocator::find(&module, &|| &table, &Pool::default(), true);
        let seen = (!found.allocating.is_empty(), !found.caveats.is_empty());
        assert_eq!(seen, (is_probed, is_named), "{flags}: {found:?}");
    }
}
