//! Reaching an S3 bucket, with the credentials that the environment has.

use anyhow::{Result, ensure};
use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse, HttpService,
    ReqwestConnector,
};
use object_store::{ClientConfigKey, ClientOptions};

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
        .with_http_connector(Connector)
        // Only an endpoint that the user has given can be plain HTTP.
        .with_allow_http(true)
        .with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), timeout))
}

#[derive(Debug)]
struct Connector;

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        Ok(HttpClient::new(Transport(ReqwestConnector::default().connect(options)?)))
    }
}

/// The library gives up at a network error that it does not know, such as a connection that closes
/// as soon as it is made. This reports those as interruptions, which it retries where that is safe.
#[derive(Debug)]
struct Transport(HttpClient);

#[async_trait::async_trait]
impl HttpService for Transport {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        self.0.execute(request).await.map_err(|error| match error.kind() {
            HttpErrorKind::Unknown => HttpError::new(HttpErrorKind::Interrupted, error),
            _ => error,
        })
    }
}
