# Scrapes one farm. Put an admin's key in the file `farm-key` beside this one, and the API's address in `targets`.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: diffusion-farm
    authorization:
      credentials_file: farm-key
    static_configs:
      - targets: ["127.0.0.1:8700"]
