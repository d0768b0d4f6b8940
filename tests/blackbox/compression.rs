//! Compressed request bodies.

use std::io::Write;

use crate::support::*;

fn compressed(coding: &str, body: &[u8]) -> Vec<u8> {
    let level = flate2::Compression::fast();
    let mut out = Vec::new();
    let mut writer: Box<dyn Write> = match coding {
        "gzip" => Box::new(flate2::write::GzEncoder::new(&mut out, level)),
        "deflate" => Box::new(flate2::write::ZlibEncoder::new(&mut out, level)),
        "br" => Box::new(brotli::CompressorWriter::new(&mut out, 4096, 1, 20)),
        _ => Box::new(zstd::Encoder::new(&mut out, 1).unwrap().auto_finish()),
    };
    writer.write_all(body).unwrap();
    drop(writer);
    out
}

#[test]
fn each_coding_is_decoded_within_the_limit_and_a_damaged_body_is_refused() {
    let (upstream, tacho) = rig("compatible", "[limits]\nrequest_body = \"256KiB\"");
    let of_length = |length| with(request(true), json!({"note": "ab".repeat(length)})).to_string();
    for coding in ["gzip", "deflate", "br", "zstd"] {
        let client = tacho.client.header("content-encoding", coding);
        let body = compressed(coding, of_length(50_000).as_bytes());
        assert!(client.send_bytes(CHAT, &body).finish().has_done(), "{coding}");
        let received = upstream.last_post();
        assert_eq!(received.json()["note"].as_str().unwrap().len(), 100_000);
        assert_eq!(received.header("content-encoding"), None);

        let bomb =
            client.send_bytes(CHAT, &compressed(coding, of_length(2_000_000).as_bytes())).finish();
        assert!(bomb.assert_error(413, "request_too_large").contains("expands past"), "{coding}");
        for damaged in [&body[..body.len() / 2], b"{}", b""] {
            assert_eq!(client.send_bytes(CHAT, damaged).finish().status, 400, "{coding}");
        }
    }
    assert_eq!(upstream.posts().len(), 4);
}
