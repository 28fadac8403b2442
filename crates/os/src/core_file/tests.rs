use heaptrace_profile::testing::seeded;
use proptest::collection::vec;
use proptest::prelude::*;

use super::sample::{Sample, input};
use super::*;

fn samples() -> impl Strategy<Value = Sample> {
    (any::<(bool, bool)>(), 0..9usize, vec(vec(any::<u8>(), 1..200), 1..5)).prop_map(
        |(kind, padding, parts)| {
            let mut sample = Sample { padding, ..Sample::new(if kind.0 { 8 } else { 4 }, kind.1) };
            sample.segments = (1..).map(|index| index << 16).zip(parts).collect();
            sample.threads = vec![0x1_0010, 0x2_0020];
            sample.files = vec![(0x80_0000, 0x80_1000, 0x3000, "/no/such file (deleted)".into())];
            sample
        },
    )
}

proptest! {
    #![proptest_config(seeded(200))]

    #[test]
    fn what_was_written_is_read(sample in samples()) {
        let core = sample.core();
        prop_assert_eq!(core.machine(), sample.machine);
        prop_assert_eq!(core.warnings(), Vec::<String>::new());
        let threads: Vec<_> = core.threads().iter().map(|thread| (thread.tid, thread.stack_pointer)).collect();
        prop_assert_eq!(threads, [(100, Some(0x1_0010)), (101, Some(0x2_0020))]);
        let file = core.mapping_at(0x80_0fff).unwrap();
        prop_assert_eq!((file.path.to_str(), file.deleted, file.offset), (Some("/no/such file"), true, 0x3000));
        for (address, bytes) in &sample.segments {
            let mut buffer = [0; 256];
            let length = core.read(*address, &mut buffer);
            prop_assert_eq!(&buffer[..length], &bytes[..]);
        }
    }

    #[test]
    fn a_cut_core_gives_a_prefix_and_says_so(sample in samples(), cut in any::<prop::sample::Index>()) {
        let bytes = sample.bytes();
        let memory: usize = sample.segments.iter().map(|(_, bytes)| bytes.len() + sample.padding).sum();
        let core = Core::new(input(&bytes[..bytes.len() - 1 - cut.index(memory)]), Search::default()).unwrap();
        prop_assert!(core.warnings()[0].contains("truncated"));
        for (address, bytes) in &sample.segments {
            let mut buffer = [0; 256];
            let length = core.read(*address, &mut buffer);
            prop_assert_eq!(&buffer[..length], &bytes[..length]);
            prop_assert_eq!(core.absent(*address..address + bytes.len() as u64), (bytes.len() - length) as u64);
        }
    }

    #[test]
    fn a_damaged_core_is_refused_or_stays_consistent(
        sample in samples(),
        damage in vec((0..400usize, prop_oneof![Just(0xffu8), Just(0), any::<u8>()], 1..9usize), 1..6),
    ) {
        let mut bytes = sample.bytes();
        for (at, byte, length) in damage {
            bytes.iter_mut().skip(at).take(length).for_each(|old| *old = byte);
        }
        let Ok(core) = Core::new(input(&bytes), Search::default()) else { return Ok(()) };
        prop_assert!(core.mappings().windows(2).all(|pair| pair[0].end <= pair[1].start));
        let held: u64 = core.touched(0..u64::MAX).iter().map(|part| part.end - part.start).sum();
        prop_assert!(held <= bytes.len() as u64);
        for mapping in core.mappings() {
            prop_assert!(core.read(mapping.start, &mut [0; 4096]) <= bytes.len());
        }
    }
}

#[test]
fn other_files_are_refused_by_what_they_are() {
    let refusal = |bytes: &[u8]| Core::new(input(bytes), Search::default()).err().unwrap().to_string();
    assert!(refusal(b"").contains("is empty"));
    assert!(refusal(b"hello").contains("not an ELF core"));
    assert!(refusal(&own_head()).contains("an ELF file but not a core"));
}

#[test]
fn zstd_is_unpacked_and_other_compression_gets_its_command() {
    let mut sample = Sample::new(8, false);
    sample.segments = vec![(0x1000, [vec![0; 1 << 20], b"the end!".to_vec()].concat())];
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, zstd::encode_all(&sample.bytes()[..], 1).unwrap()).unwrap();
    let core = Core::open(file.path(), Search::default()).unwrap();
    assert_eq!(core.bytes(0x10_1000, 8).unwrap(), b"the end!");

    std::fs::write(&file, b"\xfd7zXZ\0...").unwrap();
    assert!(Input::open(file.path()).unwrap_err().to_string().contains("`xz -dc < '/"));
}

fn own_head() -> Vec<u8> {
    Input::open(&crate::procfs::Proc::own().executable()).unwrap().part(0, 4096).unwrap()
}

#[test]
fn only_the_same_build_fills_in_what_the_core_leaves_out() {
    let exe = std::env::current_exe().unwrap();
    let core_with = |head: Vec<u8>| {
        let mut sample = Sample::new(8, false);
        sample.segments = vec![(0x1_0000, head)];
        sample.threads = vec![0];
        let path = format!("/moved/{}", exe.file_name().unwrap().display());
        sample.files = vec![(0x1_0000, 0x1_1000, 0, path.clone()), (0x2_0000, 0x2_1000, 0, path)];
        let search = Search { exe: None, sysroot: exe.parent().map(Path::to_owned) };
        Core::new(input(&sample.bytes()), search).unwrap()
    };
    let mut head = own_head();
    assert_eq!(core_with(head.clone()).bytes(0x2_0000, 4096).as_ref(), Some(&head));

    let id = Image::parse(&head).unwrap().build_id.unwrap();
    let at = memchr::memmem::find(&head, &id).unwrap();
    head[at] ^= 1;
    let core = core_with(head);
    assert_eq!(core.bytes(0x2_0000, 4), None);
    assert!(core.warnings()[0].contains("is another build"), "{:?}", core.warnings());
}
