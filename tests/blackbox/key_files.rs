//! An upstream's key in a file, which rotates with no restart.

use crate::support::*;

#[test]
fn a_new_key_is_used_at_once_a_bad_file_keeps_the_old_and_both_are_redacted() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("key");
    std::fs::write(&file, "\u{feff}first-key-marker\r\n").unwrap();
    let (upstream, tacho) = rig("compatible", &format!("api_key_file = {file:?}"));
    let sent = || {
        assert_eq!(tacho.chat(request(true)).status, 200);
        upstream.last_post().header("authorization").unwrap().to_owned()
    };
    assert_eq!(sent(), "Bearer first-key-marker");
    std::fs::write(&file, "").unwrap();
    eventually(|| {
        tacho.log().contains("keeps its key, since its `api_key_file` is empty").then_some(())
    });
    assert_eq!(sent(), "Bearer first-key-marker");
    std::fs::write(&file, "second-key-marker\n").unwrap();
    eventually(|| (sent() == "Bearer second-key-marker").then_some(()));

    upstream.answer(|wire| refuse(wire, 400, "neither first-key-marker nor second-key-marker"));
    let refused = tacho.chat(request(true)).text();
    assert!(
        refused.contains("neither [redacted] nor [redacted]")
            && !tacho.log().contains("key-marker"),
        "{refused}"
    );
    std::fs::remove_file(&file).unwrap();
    let mut check = tacho.cli(&["check", "--config"]);
    check.arg(tacho.config_file());
    assert!(error_of(check).contains("its `api_key_file` cannot be read"));
}
