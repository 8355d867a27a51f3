//! Reaching an S3 bucket, with the credentials that the environment has.

use anyhow::{Result, ensure};
use object_store::ClientConfigKey;
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};

/// With none of these, the library would spend minutes on asking for a cloud's metadata.
const CREDENTIALS: [&str; 5] = [
    "AWS_ACCESS_KEY_ID",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
    "AWS_METADATA_ENDPOINT",
];

/// The bucket's name, and the parts of the prefix.
pub fn parse_url(url: &str) -> Option<(&str, Vec<&str>)> {
    let mut parts = url.strip_prefix("s3://")?.split('/').filter(|part| !part.is_empty());
    Some((parts.next()?, parts.collect()))
}

/// `timeout` is for one request.
pub fn builder(bucket: &str, timeout: &str) -> Result<AmazonS3Builder> {
    ensure!(
        CREDENTIALS.iter().any(|name| std::env::var_os(name).is_some()),
        "there are no credentials; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, and \
         AWS_ENDPOINT_URL unless it is Amazon's"
    );
    super::tls::install_provider();
    Ok(AmazonS3Builder::from_env()
        .with_bucket_name(bucket)
        // Only an endpoint that the user has given can be plain HTTP.
        .with_allow_http(true)
        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), timeout))
}
