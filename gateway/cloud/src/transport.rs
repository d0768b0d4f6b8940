//! The HTTP client that the caller lends to the clouds' SDKs.

use std::net::IpAddr;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response, Uri};

/// Sends requests to token services.
#[async_trait]
pub trait Transport: Send + Sync {
    /// Sends a request whose URI is absolute, and reads the whole response, whatever its status.
    ///
    /// It must not follow redirects, since requests carry secrets, nor use an outbound proxy where
    /// [`is_metadata_service`] holds. It needs no timeout: the future is dropped when time runs out.
    async fn send(&self, request: Request<Bytes>) -> Result<Response<Bytes>, String>;
}

/// Whether the URI names a cloud's metadata service, which answers only its own machine.
///
/// Through a proxy, such a request would fail, or return the credentials of the proxy's machine.
pub fn is_metadata_service(uri: &Uri) -> bool {
    let host = uri.host().unwrap_or_default();
    match host.trim_matches(['[', ']']).parse() {
        Ok(IpAddr::V4(address)) => address.is_link_local(),
        // AWS's services are in fd00:ec2::/32, and Google's is at fd20:ce::254.
        Ok(IpAddr::V6(address)) => {
            matches!(address.segments(), [0xfd00, 0xec2, ..] | [0xfd20, 0xce, .., 0x254])
        }
        Err(_) => host.trim_end_matches('.').eq_ignore_ascii_case("metadata.google.internal"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn metadata_services_are_told_from_other_hosts() {
        let check = |host: &str| is_metadata_service(&format!("http://{host}/").parse().unwrap());
        for host in
            ["169.254.169.254", "169.254.170.23:80", "[fd00:ec2::254]", "metadata.google.internal"]
        {
            assert!(check(host), "{host}");
        }
        for host in [
            "sts.us-east-1.amazonaws.com",
            "10.0.0.1",
            "[fd00::1]",
            "metadata.google.internal.example",
        ] {
            assert!(!check(host), "{host}");
        }
    }
}
