//! What other users can plant is in the end-to-end tests, which have root.

use std::fs;
use std::os::unix::fs::symlink;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn ones_own_links_lead_where_the_kernel_goes(
        names in prop::collection::vec(r"a|b|file|up|deep|whole|loop|none|\.|\.\.", 1..6),
    ) {
        let top = tempfile::tempdir().unwrap();
        let at = |name: &str| top.path().join(name);
        fs::create_dir_all(at("a/b")).unwrap();
        fs::write(at("a/file"), "").unwrap();
        for (link, target) in [("a/up", ".."), ("deep", "a/b"), ("a/b/file", "../file"), ("loop", "loop")] {
            symlink(target, at(link)).unwrap();
        }
        symlink(at("a"), at("whole")).unwrap();
        // To `Path`, a last `.` is not there.
        let path: std::path::PathBuf = at(&names.join("/")).components().collect();

        let found = Place::find(&path, None).and_then(|place| match place.end {
            End::Entry(_, stat) => Ok(stat),
            _ => place.into_directory()?.metadata(),
        });
        let identity = |stat: io::Result<Metadata>| stat.map(|it| it.ino()).map_err(|it| it.raw_os_error());
        prop_assert_eq!(identity(found), identity(fs::metadata(&path)));
    }
}
