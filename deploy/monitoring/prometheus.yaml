# Scrapes one server, with a key that may only read:
#   modelbay keys add prometheus --role read > modelbay.token
# That file lies beside this one. Leave `authorization` out for a server without a token.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: modelbay # The alert ModelbayDown looks for this name.
    authorization:
      credentials_file: modelbay.token
    static_configs:
      - targets: ["127.0.0.1:8080"]
