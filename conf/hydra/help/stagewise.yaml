# @package hydra.help
app_name: stagewise
header: stagewise trains one PyTorch model across several processes or machines.
footer: Every key is explained in docs/config.md. Hydra's own flags are under --hydra-help.
template: |
  ${hydra.help.header}

  == Examples ==
  stagewise                                           two local workers, a small GPT
  stagewise partition=4way trainer.steps=500          choose an option; set a key
  stagewise -m partition=single,2way,4way             sweep, and end with a table
  stagewise --config-dir my_conf model=mine data=mine your own model and data
  stagewise experiment=chat                           fine-tune a chat model with LoRA; then talk to it:
  stagewise action=generate from_run=outputs/RUN 'generate.prompt="Where is the laser?"'
  stagewise action=export from_run=outputs/RUN        a folder for Ollama, vLLM and llama.cpp
  stagewise partition.replicas=2                      two copies of the pipeline share each batch
  stagewise topology=ssh 'topology.hosts=[lab2]'      on any machines that you can ssh to
  stagewise topology=slurm partition=4way             submit to Slurm and follow the job
  stagewise topology=manual topology.master=HOST topology.rank=N   type on each host
  stagewise action=serve                              on a cloud VM; then, at home:
  stagewise topology=cloud topology.hosts=[ADDRESS]
  stagewise action=plan partition=4way                show stages, memory and predicted speed
  stagewise action=doctor topology=...                check the network, train nothing
  stagewise trainer.resume=outputs/RUN                go on from a checkpoint

  == Groups (choose with group=option) ==
  $APP_CONFIG_GROUPS
  == Keys (set with section.key=value) ==
  $CONFIG
  ${hydra.help.footer}
